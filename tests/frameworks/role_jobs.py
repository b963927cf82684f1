"""Real jobs with roles, each with a planted delay. Usage: role_jobs.py OUT KIND FOLDER"""

import sys
import time
from pathlib import Path

import torch

OUT, KIND, FOLDER = Path(sys.argv[1]), *sys.argv[2:4]


def note_step():
    with (OUT / "losses-0").open("a") as file:
        print(0, file=file)


def planted_delay(seconds):
    time.sleep(seconds)


def grpo():
    import datasets
    import trl
    from tiny import tiny_model

    def reward(completions, **_):
        planted_delay(0.3)
        note_step()
        return [float(len(text)) for text in completions]

    model, tokenizer = tiny_model()
    options = trl.GRPOConfig(
        output_dir=FOLDER,
        use_cpu=True,
        bf16=False,
        max_steps=10**5,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=16,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    prompts = datasets.Dataset.from_dict({"prompt": ["w3 w4 w5"] * 1000})
    trl.GRPOTrainer(model, reward, options, prompts, processing_class=tokenizer).train()


def actors():
    import ray

    @ray.remote(num_cpus=0)
    class Rollout:
        def __init__(self, is_slow):
            self.model, self.is_slow = torch.nn.Linear(8, 8), is_slow

        def generate(self, weights):
            self.model.load_state_dict(weights)
            planted_delay(0.6 if self.is_slow else 0.05)
            with torch.no_grad():
                return self.model(torch.ones(4, 8))

    @ray.remote(num_cpus=0)
    class Learner:
        def __init__(self):
            self.model = torch.nn.Linear(8, 8)
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)

        def update(self, batches):
            self.model(torch.cat(batches)).sum().backward()
            self.optimizer.step()
            return self.model.state_dict()

    ray.init(address="local", num_cpus=1, include_dashboard=False, _temp_dir=FOLDER)
    learner, batches = Learner.remote(), [torch.ones(4, 8)]
    rollouts = [Rollout.remote(is_slow) for is_slow in (False, True)]
    while True:
        weights = ray.get(learner.update.remote(batches))
        batches = ray.get([one.generate.remote(weights) for one in rollouts])
        note_step()


def serve():
    """Transformers' own server, whose model's tokenizer is slow to turn tokens into text."""
    import transformers
    from tiny import tiny_model
    from transformers.cli.transformers import main

    for part in tiny_model():
        part.save_pretrained(FOLDER)
    decode = transformers.PreTrainedTokenizerBase.decode

    def slow_decode(*args, **options):
        planted_delay(0.2)
        note_step()
        return decode(*args, **options)

    transformers.PreTrainedTokenizerBase.decode = slow_decode
    sys.argv = ["transformers", "serve", FOLDER, "--host=127.0.0.1", f"--port={sys.argv[4]}"]
    main()


if __name__ == "__main__":
    {"grpo": grpo, "actors": actors, "serve": serve}[KIND]()
