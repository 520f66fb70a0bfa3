"""Build a Hugging Face model from its config, with random weights and a random batch."""

from typing import Any

from gradcost.engine.models.extras import import_extra
from gradcost.engine.models.hf import configs, heads
from gradcost.engine.models.hf.batches import BATCHES, unlabelled
from gradcost.engine.models.hf.maker import BatchMaker, NoBatchError
from gradcost.engine.models.hf.refusals import cause_of, refused_by_name
from gradcost.engine.models.seeding import seed_everything
from gradcost.engine.models.workload import Workload
from gradcost.errors import SpecError
from gradcost.spec import HfModel
from gradcost.wire import Request

__all__ = ["build", "refused_by_name"]


def build(section: HfModel, request: Request) -> Workload:
    transformers, spec = import_extra("hf"), request.spec
    given = section.config or request.hub_config
    if given is None:
        raise SpecError(
            f"model.id: the config of {section.id} was not fetched. Put the contents of its "
            "config.json in model.config."
        )
    config = configs.config_of(transformers, given)
    notes = configs.unread_keys(config, given) if section.config else []
    head = heads.head_of(transformers, config, section.task)
    _fill_token_ids(config, head.task)
    seed_everything(spec.seed)
    model = head.build(config)
    configs.untie_head(given, model)
    notes += [*head.notes, *configs.what_was_left_out(given, model)]
    notes += configs.stop_layerdrop(model) if spec.estimate else []
    maker, task = BatchMaker(model, section, spec.batch_size or 1), head.task
    try:
        inputs = BATCHES[task](maker)
    except NoBatchError as error:
        reason = f"gradcost cannot make {error.what} for {type(model).__name__}"
        reason += f" ({cause_of(error.__cause__)})" if error.__cause__ else ""
        if section.task or not head.text_task:
            way_out = (
                f"Set task to {head.text_task} for text alone, or use" if head.text_task else "Use"
            )
            raise SpecError(f"model: {reason}. {way_out} a python factory.") from None
        maker, task = BatchMaker(model, section, maker.size), head.text_task
        inputs = BATCHES[task](maker)
        notes.append(
            f"{reason}. To measure it with such a batch, build the model and the batch in a "
            "python factory."
        )
    resolved = {"task": task, **maker.sizes(task)}
    return Workload(
        model=model.train(),
        inputs=inputs if spec.backward else unlabelled(inputs, maker),
        resolved=resolved,
        notes=(*notes, *maker.notes, *heads.idle_parts(model, inputs, task)),
    )


def _fill_token_ids(config: Any, task: str) -> None:
    """Some heads refuse to run without these, and which ids they are changes no cost."""
    has_decoder = task == "seq2seq" or getattr(config, "is_encoder_decoder", False)
    needed = ["pad_token_id"] * (has_decoder or task in ("sequence-classification", "ctc"))
    for name in needed + ["decoder_start_token_id"] * has_decoder:
        if getattr(config, name, None) is None:
            setattr(config, name, 0)
    if getattr(config, "default_language", "") is None:  # X-MOD has an adapter for each.
        config.default_language = config.languages[0]
    if "<image>" in (getattr(config, "vocabulary_map", None) or {}):
        config.image_token_id = config.vocabulary_map["<image>"]
