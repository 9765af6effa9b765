# The smallest run that reaches every cell, live, in about a minute. It gives no verdicts.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

control_seeds: 1  # Draws of the control's orders
control_orders: 1  # Of each kind, in each seed
control_warm_steps: 80  # Enough for nano to end its replies and its episodes
helds: [1]  # The dial's words in a parcel
rates: [1]  # The dial's chances of a change
sweep_scenarios: 1  # Orders for each point of the dial
nano_seeds: 1  # Worlds of OPOD's control
nano_warm_steps: 1  # Of the supervised start in OPOD's control
nano_scenarios: 2  # Jobs that OPOD learns from
nano_tests: 2  # Jobs that it is tested on
nano_epochs: 1  # Of OPOD
live_scenarios: 2  # Jobs in the short run that trains while you watch
model: {model: HuggingFaceTB/SmolLM2-135M-Instruct}  # Plays every role in the replication
dev_scenarios: 1  # Of each kind, in the replication's pilot
limits: {steps: 1, agent_steps: 1, agents: 1}  # Of the replication's episodes
reply_tokens: 2  # The limit of a reply
