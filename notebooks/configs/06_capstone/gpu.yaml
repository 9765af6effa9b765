# Paper scale.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

# The pretrained Director, trained with LoRA
director_model: {model: Qwen/Qwen3.5-4B, options: {enable_thinking: false}}
writer_model: &large {model: Qwen/Qwen3.5-9B, options: {enable_thinking: false}}  # RASI's optimiser
card_writer: *large  # A model that distils and revises cards
reviewer_model: *large  # With none, a rule reviews
worker_models:  # By name, with prices; the first is the default
  large: {model: Qwen/Qwen3.5-9B, options: {enable_thinking: false}, prices: [0.9, 0.9]}
  small: {model: Qwen/Qwen3.5-2B, options: {enable_thinking: false}, prices: [0.2, 0.2]}
cost_weight: 700  # these Workers cost about 25 times as much
train_tasks: 100  # For each source
test_tasks: 100  # For each source
sources: ["harbour:1", "harbour:2", "harbour:3"]  # Each a family:level, a public set or a file
live_cycles: 1  # Of the short run that trains while you watch
lora_seeds: 5  # The pretrained Director's training runs in each variant, in nano's place
lora_warm_steps: 0  # Of the pretrained Director's warm start; with 0, it writes its own edits
lora_cycles: 50  # Of the pretrained Director's self-play
lora_pairs: 12  # A cycle has twice as many tasks
lora_rank: 64  # Of the pretrained Director's adapter
lora_learning_rate: 1e-5  # Of the pretrained Director's policy gradient
