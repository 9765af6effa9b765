# Paper scale.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

# The pretrained Director, trained with LoRA
director_model: &large {model: Qwen/Qwen3.5-9B, options: {enable_thinking: false}}
card_writer: *large  # A model that distils cards; with none, a card advises an untried plan
audited_model: *large  # The model whose skills are audited
worker_models:  # By name; a new agent gets the first
  large: *large
  small: &small {model: Qwen/Qwen3.5-2B, options: {enable_thinking: false}}
# Each plays every agent, after training
swapped_models: [*small, {model: Qwen/Qwen3.5-4B, options: {enable_thinking: false}}]
answer_tokens: 256  # The limit of a Worker's answer
code_tokens: 512  # The limit of a Worker's program
# To train on: family:level, public sets or your own files
sources: [gsm8k, hotpotqa, nq_open, mbpp, "shop:3"]
held_out_sources: [math500, humaneval, "errand:2"]  # Kinds of task that are only tested
survey_tasks: 40  # For each family
train_tasks: 200  # For each source
test_tasks: 100  # For each source
held_out_tasks: 100  # For each held-out source
swapped_tasks: 100  # For each source, with swapped Workers
search_tasks: 24  # For each source, in the search for a fixed workflow
max_agents: 6  # In a graph
max_edits: 24  # That the Director may make
prompt_tokens: 64  # For each agent's prompt that it writes; with 0, it only picks a role
card_folder: $DATA/skills/director-public  # The Director's first cards
live_cycles: 1  # Of the short run that trains while you watch
nano_seeds: 0  # Training runs of the nano Director in each variant; 0 leaves it out
# Its variants: full, and any others of section 7
lora_variants: [full, never shown, always shown, fixed schedule, uniform tasks, no distillation]
lora_warm_steps: 0  # Of the pretrained Director's warm start; with 0, its prompt explains the edits
lora_cycles: 200  # Of the pretrained Director's self-play
lora_pairs: 12  # A cycle has twice as many tasks
lora_rank: 64  # Of the pretrained Director's adapter
lora_learning_rate: 1e-5  # Of the pretrained Director's policy gradient
grpo_steps: 200  # Of the baseline that trains a Worker; 0 leaves it out
grpo_batch: 24  # The GRPO baseline's tasks in a step
grpo_group: 5  # The GRPO baseline's rollouts for each task
