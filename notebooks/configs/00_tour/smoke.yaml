# The smallest run that reaches every cell, live, in about a minute. It gives no verdicts.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

model: HuggingFaceTB/SmolLM2-135M-Instruct  # the one model that the tests download
models: [HuggingFaceTB/SmolLM2-135M-Instruct]  # For the survey of difficulty
survey_tasks: 1  # In the survey, for each family and level
test_tasks: 3  # In the comparison, for each family
warm_steps: 30  # Of nano's warm start
nano_steps: 3  # Of nano's policy gradient
nano_seeds: 1  # Training runs of nano in each condition
batch: 3  # Tasks in a training step
held_out_tasks: 3  # That each trained model is tested on
lora_steps: 1  # Of the learner's policy gradient
lora_seeds: 1  # The learner's training runs
