# The smallest run that reaches every cell, live, in about a minute. It gives no verdicts.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

# The agent that uses the skill: a name, or Engine arguments
executor_model: HuggingFaceTB/SmolLM2-135M-Instruct
optimiser_model: HuggingFaceTB/SmolLM2-135M-Instruct  # The model that writes it
harnesses: [sql]  # RA-4 to RA-6 use the first
corpus: $DATA/skills/corpus  # the built-in one, which needs no download
train_tasks: 1  # For each harness
validation_tasks: 1  # For each harness
test_tasks: 1  # For each harness
seeds: 1  # Of the optimiser
more_seeds: 0  # On top of those, for RA-1 alone
batch: 1  # Training tasks in a step; for your own task file, see own_batch
rollouts: 3  # The most that one update run may spend
k: 2  # Sections retrieved for each lesson
first_needs: 1  # The most lessons in a first skill
step_needs: 1  # The most lessons in one update
chars: 80  # Of each section or transcript that the optimiser reads
lesson_tokens: 24  # The limit of one lesson
ks: [1]  # The other values of k, for RA-5
fractions: [0.5]  # Shares of the corpus, for RA-6
