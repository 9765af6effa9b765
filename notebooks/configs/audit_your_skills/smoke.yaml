# The smallest run that reaches every cell.
model: HuggingFaceTB/SmolLM2-135M-Instruct
groups: 3
max_tokens: 8
