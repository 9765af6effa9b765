# Paper scale.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

# The agent that uses the skill: a name, or Engine arguments
executor_model: &qwen {model: Qwen/Qwen3.5-9B, options: {enable_thinking: false}}
optimiser_model: *qwen  # The model that writes it
harnesses: [sql, sheets, household]  # the last needs the textworld extra
train_tasks: 80  # For each harness
validation_tasks: 40  # For each harness
test_tasks: 120  # For each harness
# The optimisers to compare; [] leaves the comparison out
updaters: [RASO, TextGrad, SkillOpt, GEPA, RASI alone, RASU alone, neither, "RASO, updates not adapted"]
update_harnesses: 3  # How many of the harnesses they run on
batch: 40  # Training tasks in a step; for your own task file, see own_batch
rollouts: 360  # The most that one update run may spend
first_needs: 12  # The most lessons in a first skill
step_needs: 8  # The most lessons in one update
chunk: 8  # Failures that are read at once
chars: 2000  # Of each section or transcript that the optimiser reads
lesson_tokens: 128  # The limit of one lesson
