# Paper scale.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

model: Qwen/Qwen2.5-3B-Instruct  # For the first rollouts and the comparison: a name, or Engine arguments
# For the survey of difficulty
models: [Qwen/Qwen2.5-1.5B-Instruct, Qwen/Qwen2.5-3B-Instruct, Qwen/Qwen2.5-7B-Instruct]
learner: Qwen/Qwen2.5-1.5B-Instruct  # The model that is trained with LoRA, always in this process
test_tasks: 100  # In the comparison, for each family
lora_steps: 50  # Of the learner's policy gradient
