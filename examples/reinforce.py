"""Reinforcement learning: samples from a session, scores here, and trains that same session.

    python examples/reinforce.py [URL]

The reward is the share of an answer's characters that are digits. No weights are ever copied: a
sample sees exactly the steps that were submitted before it, whatever becomes of the worker.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphmill

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "My favourite thing is"
SAMPLES, LENGTH = 16, 8


class Policy(torch.nn.Module):
    """Its loss makes each sampled token likelier in proportion to its advantage."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, advantages):
        logits = self.model(tokens[:, :-1], use_cache=False).logits[:, -LENGTH:]
        chosen = logits.log_softmax(-1).gather(-1, tokens[:, -LENGTH:, None])[..., 0]
        return {"loss": -(advantages * chosen).mean()}


def reward(text):
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def learn(client, name=MODEL, rounds=20, lr=2e-5):
    """Yields each round's mean reward."""
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = torch.tensor([prompt + [0] * LENGTH] * SAMPLES)

    session = client.session("reinforce")
    sample = session.add_graph("sample", f"hf:{name}")
    train = session.add_graph(
        "train",
        Policy(model).train(),
        example=(tokens, torch.ones(SAMPLES, LENGTH)),
        strip_prefix="model.",  # So its variables are those that `sample` reads.
        optimizer={"name": "AdamW", "lr": lr},
        clip_norm=1.0,
        stop_on_failure=True,
    )

    params = {"max_tokens": LENGTH, "temperature": 1, "top_k": 0, "top_p": 1}
    for start in range(0, rounds * SAMPLES, SAMPLES):
        seeds = range(start, start + SAMPLES)
        answers = list(sample.map([PROMPT] * SAMPLES, params=params, seed=seeds))
        rewards = torch.tensor([reward(answer["text"]) for answer in answers])
        advantages = torch.zeros(SAMPLES, LENGTH)  # Nothing is learnt past an answer's end.
        for row, answer in enumerate(answers):
            drawn = torch.tensor(answer["tokens"])
            tokens[row, len(prompt) : len(prompt) + len(drawn)] = drawn
            advantages[row, : len(drawn)] = (rewards[row] - rewards.mean()) / (rewards.std() + 1e-6)
        train.submit((tokens, advantages))
        yield rewards.mean().item()


if __name__ == "__main__":
    with graphmill.connect(sys.argv[1]) if len(sys.argv) > 1 else graphmill.local() as connected:
        for number, mean in enumerate(learn(connected), 1):
            print(f"Round {number:2}  reward {mean:.2f}  {'#' * round(50 * mean)}")
