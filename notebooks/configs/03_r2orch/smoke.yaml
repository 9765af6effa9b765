# The smallest run that reaches every cell, live, in about a minute. It gives no verdicts.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

worker_models: {large: &small HuggingFaceTB/SmolLM2-135M-Instruct}  # By name; a new agent gets the first
swapped_models: [*small]  # Each plays every agent, after training
audited_model: *small  # The model whose skills are audited
code_tokens: 8  # The limit of a Worker's program
sources: ["lookup:2", "programs:2"]  # To train on: family:level, public sets or your own files
held_out_sources: ["sums:3"]  # Kinds of task that are only tested
families: ["shop:2"]  # Each a family:level, for the survey
max_agents: 1  # In a graph
max_edits: 3  # That the Director may make
lora_variants: [full]  # The pretrained Director's variants: full, and any others of section 7
grpo_group: 2  # The GRPO baseline's rollouts for each task
simulated_runs: 2  # For each setting of the withdrawal rule
audit_groups: 3  # The audit's budget, in groups of five rollouts
survey_tasks: 1  # For each family
train_tasks: 1  # For each source
test_tasks: 1  # For each source
held_out_tasks: 1  # For each held-out source
swapped_tasks: 1  # For each source, with swapped Workers
search_tasks: 1  # For each source, in the search for a fixed workflow
live_cycles: 1  # Of the short run that trains while you watch
nano_seeds: 1  # Training runs of the nano Director in each variant; 0 leaves it out
nano_warm_steps: 1  # Of nano's warm start
nano_cycles: 1  # Of nano's self-play
nano_pairs: 1  # A cycle has twice as many tasks
lora_warm_steps: 1  # Of the pretrained Director's warm start; with 0, its prompt explains the edits
lora_cycles: 1  # Of the pretrained Director's self-play
lora_pairs: 1  # A cycle has twice as many tasks
grpo_steps: 1  # Of the baseline that trains a Worker; 0 leaves it out
grpo_batch: 1  # The GRPO baseline's tasks in a step
