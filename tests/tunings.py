"""A fine-tuning's batches through a plain PyTorch loop, with transformers' own losses."""

import torch

from graphmill.hf.repositories import Repository
from graphmill.tuning import models
from graphmill.tuning.plans import make_plan
from graphmill.tuning.runs import Logged
from graphmill.tuning.settings import Request
from graphmill_models.codecs.images import levels_of


def plan_of(model, data, eval=None, **settings):
    request = Request.of(f"hf:{model}", data, eval, settings)
    return make_plan(request, Repository.find(model), Logged())


def plain_losses(plan):
    model, losses = models.load(plan.task).train(), []
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0, fused=True)
    for epoch in range(plan.task.settings.epochs):
        for batch, seed, lr in plan.epoch(epoch):
            inputs = _as_transformers_takes(plan.task, model, batch)
            torch.manual_seed(seed)
            (loss := model(**inputs).loss).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses


def _as_transformers_takes(task, model, batch):
    given = {name: torch.from_numpy(array).long() for name, array in task.collate(batch).items()}
    if "pixels" in given:
        levels = torch.tensor(levels_of(task._image))
        channels = [levels[at][given["pixels"][:, at]] for at in range(3)]
        return {"pixel_values": torch.stack(channels, 1), "labels": given["labels"]}
    tokens = given["tokens"]
    mask = torch.arange(tokens.shape[1]) < torch.tensor([[example.length] for example in batch])
    inputs = {
        "input_ids": tokens.where(mask, model.config.pad_token_id or 0),
        "attention_mask": mask.long(),
    }
    if "answers" not in given:
        types = {"token_type_ids": given["types"]} if "types" in given else {}
        return inputs | types | {"labels": given["labels"]}
    labels = torch.full_like(tokens, -100)
    labels.view(-1)[given["answers"]] = tokens.view(-1)[given["answers"]]
    return inputs | {"labels": labels}
