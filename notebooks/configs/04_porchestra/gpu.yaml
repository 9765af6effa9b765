# Paper scale.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

# Plays every role in the contest: a name, or Engine arguments
model: &qwen {model: Qwen/Qwen3.5-9B, options: {enable_thinking: false}}
student_model: *qwen  # The orchestrator that OPOD trains, with LoRA
own_model: *qwen  # The model that plays them
warm_steps: 0  # Of the model's warm start; with 0 it is not trained, and its prompts explain the rules
warm_learning_rate: 1e-4  # Of the warm starts
lora_rank: 32  # Of the adapters
test_scenarios: 150  # Of each static kind; the dynamic kinds get twice as many
limits: &limits {steps: 300, agent_steps: 30, agents: 10}  # Of an episode
reply_tokens: 512  # The limit of a reply
sweep_scenarios: 100  # For withholding, and for each point of both sweeps
slacks: [0, 1, 2, 4, 8]  # The minutes to spare before a deadline
lora_seeds: 3  # The student's OPOD runs; 0 leaves it out
lora_scenarios: 200  # Of each kind that it learns from, and as many that it is tested on
lora_learning_rate: 1e-5  # Of the student's OPOD
nano_seeds: 0  # OPOD runs of nano; 0 leaves it out
live_scenarios: 2  # Of each kind, in the short run that trains while you watch
own_limits: *limits  # Of those episodes
own_tokens: 512  # The limit of each reply in them
