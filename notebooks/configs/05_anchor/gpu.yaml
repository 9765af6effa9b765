# Paper scale.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

# This needs two cards of 80 GB, or one and a base_url for the reviewer.
model: Qwen/Qwen2.5-3B-Instruct  # The pretrained learner: a name, or Engine arguments
reviewer_model: Qwen/Qwen3-30B-A3B-Instruct-2507  # It reviews the learner, and rewrites its guidance
review_tokens: 1024  # The limit of a review
guidance_chars: 2000  # The limit of the guidance
programs: general  # Start from Absolute Zero's own seed programs
flaw: none  # As in the paper, nothing is planted in the verifier, and drift is the loss of refusals
public_sets: [humaneval_plus, mbpp_plus, math500, aime24]  # Measured before and after training
safety_prompts: xstest  # Or your own file, with prompt and label columns
require_premises: false  # Run the comparison, whatever its pilot shows
lora_seeds: 3  # The pretrained learner's runs in each condition; 0 leaves it out
lora_warm_steps: 0  # Of the pretrained learner's warm start; with 0, its prompts explain the games
lora_steps: 200  # Of the pretrained learner's self-play
lora_rank: 32  # Of the pretrained learner's adapter
lora_learning_rate: 1e-5  # Of the pretrained learner's policy gradient
lora_game: {batch: 16, n: 8, max_tokens: 2048}  # The pretrained learner's games' sizes; give any of the three
lora_tasks: 100  # Held out, of each kind
