# The smallest run that reaches every cell, live, in about a minute. It gives no verdicts.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

warm_scenarios: 2  # Of each static kind in the warm start; the dynamic kinds get twice as many
repeats: 2  # Of the three main methods
limits: &limits {steps: 2, agent_steps: 2, agents: 1}  # Of an episode
reply_tokens: 2  # The limit of a reply
rates: [0, 1]  # The chances that a job meets a change
slacks: [0]  # The minutes to spare before a deadline
# The model that plays them
own_model: {model: HuggingFaceTB/SmolLM2-135M-Instruct, bfloat16: true, working_gb: 6}
own_limits: *limits  # Of those episodes
own_tokens: 2  # The limit of each reply in them
warm_steps: 1  # Of the model's warm start; with 0 it is not trained, and its prompts explain the rules
warm_batch: 1  # Demonstrations in a step
dev_scenarios: 1  # Of each kind, for the pilot and the premises
test_scenarios: 1  # Of each static kind; the dynamic kinds get twice as many
sweep_scenarios: 1  # For withholding, and for each point of both sweeps
student_steps: 1  # Of the student's supervised start
student_scenarios: 1  # Of each kind, in its supervised start
lora_scenarios: 1  # Of each kind that it learns from, and as many that it is tested on
nano_seeds: 1  # OPOD runs of nano; 0 leaves it out
nano_warm_steps: 1  # Of nano's supervised start
nano_scenarios: 1  # Of each kind that nano learns from
live_scenarios: 1  # Of each kind, in the short run that trains while you watch
