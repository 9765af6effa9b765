# The smallest run that reaches every cell.
model: HuggingFaceTB/SmolLM2-135M-Instruct
limits: {steps: 1}
reply_tokens: 4
