# The smallest run that reaches every cell.
steps: 2
groups: 2
warm_steps: 1
sums_warm_steps: 1
reviewed_steps: 2
