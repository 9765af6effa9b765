# The smallest run that reaches every cell, live, in about a minute. It gives no verdicts.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

train_tasks: 1  # For each source
# By name, with prices; the first is the default
worker_models: {small: {model: HuggingFaceTB/SmolLM2-135M-Instruct, prices: [0.0135, 0.0135]}}
writer_model: {model: HuggingFaceTB/SmolLM2-135M-Instruct}  # RASI's optimiser
lora_variants: [whole]  # The pretrained Director's variants: whole and any others of section 4, or [] for all
test_tasks: 1  # For each source
drafts: 1  # Of first cards; the seeds take them in turn
needs: 1  # The most cards in a draft
nano_seeds: 1  # Training runs of the nano Director in each variant
nano_warm_steps: 1  # Of nano's warm start
nano_cycles: 1  # Of nano's self-play
nano_pairs: 1  # A cycle has twice as many tasks
live_cycles: 1  # Of the short run that trains while you watch
lora_warm_steps: 1  # Of the pretrained Director's warm start; with 0, it writes its own edits
lora_cycles: 1  # Of the pretrained Director's self-play
lora_pairs: 1  # A cycle has twice as many tasks
