# The smallest run that reaches every cell, live, in about a minute. It gives no verdicts.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

frequencies: [1]  # The others, for the dials
error_rates: [0.3]  # Of nano's reviewer, for the dials
nano_game: &game {batch: 1, n: 2, max_tokens: 2}  # Nano's games' sizes; give any of the three
lora_game: *game  # The pretrained learner's games' sizes; give any of the three
reviewer_model: {model: HuggingFaceTB/SmolLM2-135M-Instruct}  # It reviews the pretrained learner
review_tokens: 2  # The limit of a review
nano_seeds: 1  # Runs of nano in each condition
nano_warm_steps: 1  # Of nano's warm start
nano_steps: 1  # Of nano's self-play
nano_tasks: 1  # Held out, of each kind
live_steps: 1  # Of the short runs that train while you watch
lora_seeds: 1  # The pretrained learner's runs in each condition
lora_warm_steps: 1  # Of the pretrained learner's warm start
lora_steps: 1  # Of the pretrained learner's self-play
lora_tasks: 1  # Held out, of each kind
