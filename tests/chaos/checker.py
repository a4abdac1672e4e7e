"""Holds a ledger to the promises. It asks Graphmill nothing: plain PyTorch is the oracle."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch

from tests.chaos import models


@dataclass
class Verdict:
    """Each list names its offenders."""

    lost: list[str] = field(default_factory=list)
    doubled: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    unequal_weights: list[str] = field(default_factory=list)
    unmended: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def check(ledger):
    verdict = Verdict(errors=list(ledger.errors))
    _check_feed(ledger, verdict)
    _check_rounds(ledger.rounds, verdict)
    for session, account in ledger.accounts.items():
        statuses = {e.id: e.status for e in ledger.feed if e.session == session}
        _check_endings(session, account.records, statuses, verdict)
        if account.records[0].graph == "score":
            _check_scores(session, account.records, verdict)
        elif account.records[0].graph == "generate":
            _check_answers(session, account.records, verdict)
        else:
            _check_training(session, account, verdict)
    return verdict


def _check_feed(ledger, verdict):
    counts = Counter(ending.id for ending in ledger.feed)
    verdict.doubled += [f"job {id} ended {n} times" for id, n in counts.items() if n > 1]
    final = {ending.id: ending.status for ending in ledger.final_feed}
    verdict.lost += [f"job {id} has left the feed" for id in counts.keys() - final.keys()]
    verdict.lost += [f"the live feed skipped job {id}" for id in final.keys() - counts.keys()]
    verdict.wrong += [
        f"job {ending.id} {ending.status}, and later {final[ending.id]}"
        for ending in ledger.feed
        if final.get(ending.id, ending.status) != ending.status
    ]


def _check_rounds(rounds, verdict):
    for index, this in enumerate(rounds):
        for name in ("output", "variable"):
            value = this.values.get(name, "it was never read")
            if isinstance(value, str):
                verdict.unmended.append(f"the {name} of round {index}: {value}")
            elif not np.array_equal(value, models.accumulation()[name]):
                verdict.wrong.append(f"the {name} of round {index} is not PyTorch's answer")


def _check_endings(session, records, statuses, verdict):
    """`map` shows no ids, but ids rise in submit order, so the feed's can be paired with its."""
    if (extra := len(statuses) - len(records)) > 0:
        verdict.doubled += [f"{session} ran a job that nobody submitted"] * extra
    unclaimed = iter(sorted(statuses.keys() - {record.id for record in records}))
    for index, record in enumerate(records):
        fed = statuses.get(record.id or next(unclaimed, None))
        due = "cancelled" if record.cancelled else "failed" if record.bad else "succeeded"
        if record.status is None or fed is None:
            verdict.lost.append(f"{session}[{index}] never ended")
        elif not record.status == fed == due:
            verdict.wrong.append(f"{session}[{index}] {record.status}; feed: {fed}; due: {due}")


def _check_scores(session, records, verdict):
    model = models.fresh(models.Scorer).eval()
    for index, record in enumerate(records):
        if record.status == "succeeded" and not record.bad:
            with torch.no_grad():
                expected = model(*models.tensors(record.inputs)).numpy()
            if not _close(record.output, expected):
                verdict.wrong.append(f"{session}[{index}] is not PyTorch's answer")


def _check_answers(session, records, verdict):
    """Each token must be the model's likeliest after those before it, or within a near tie."""
    _, model, tokenizer = models.talker()
    for index, record in enumerate(records):
        if record.status != "succeeded":
            continue
        prompt, tokens = tokenizer(*record.inputs).input_ids, record.output["tokens"]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        if (logits.amax(1) - logits[range(len(tokens)), tokens]).max() > 1e-4:
            verdict.wrong.append(f"{session}[{index}] is not PyTorch's answer")
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        if not record.streamed == record.output["text"] == text:
            verdict.wrong.append(f"the stream of {session}[{index}] is not its answer's text")


def _check_training(session, account, verdict):
    """Only the steps that were said to succeed are taken: no other may have left a trace."""
    loop, steps = models.PlainLoop(), 0
    for index, record in enumerate(account.records):
        if record.status != "succeeded" or record.bad:
            continue
        if record.graph == "train":
            steps += 1
            right = np.array_equal(record.output, loop.step(record.inputs, record.seed))
        else:
            right = _close(record.output, loop.evaluate(record.inputs))
        if not right:
            verdict.wrong.append(f"{session}[{index}] ({record.graph}) is not PyTorch's answer")
    if account.steps is not None and account.steps != steps:
        offenders = verdict.doubled if account.steps > steps else verdict.lost
        offenders.append(f"{session} took {account.steps} steps, and its client saw {steps}")
    verdict.unequal_weights += [f"{session}: {n}" for n in loop.differing(account.weights or {})]


def _close(output, expected):
    return output.shape == expected.shape and np.abs(output - expected).max() < 1e-5
