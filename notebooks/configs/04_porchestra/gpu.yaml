# Paper scale. GAIA2 has a command of its own: see docs/porchestra.md.
# A setting that is not here keeps its default from settings.py. The parameters cell and -p overrule both.

# Plays every role in the replication: a name, or Engine arguments
model: &qwen {model: Qwen/Qwen3.5-9B, options: {enable_thinking: false}}
student_model: *qwen  # The orchestrator that OPOD trains in the replication, with LoRA
own_model: *qwen  # The model that plays your own worlds
require_premises: false  # Play the whole replication, whatever its pilot shows
dev_scenarios: 24  # Of each kind, in the replication's pilot
test_scenarios: 150  # Of each kind, in the replication
repeats: 3  # Of each method, in the replication
limits: &limits {steps: 300, agent_steps: 30, agents: 10}  # Of the replication's episodes
own_limits: *limits  # Of your own worlds' episodes
reply_tokens: 1024  # The limit of a reply
warm_learning_rate: 1e-4  # Of the pretrained models' warm starts
lora_rank: 32  # Of the adapters
lora_seeds: 3  # The student's OPOD runs; 0 leaves it out
lora_scenarios: 200  # Of each kind that it learns from, and as many that it is tested on
lora_learning_rate: 1e-5  # Of the student's OPOD
