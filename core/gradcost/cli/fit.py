"""`gradcost fit`."""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from gradcost import settings
from gradcost.cli.files import check_writable
from gradcost.cli.progress import ProgressLine
from gradcost.cli.result import show_fit
from gradcost.cli.target import factory_roots, refuse_bundle, spec_of
from gradcost.client import Client
from gradcost.errors import SettingError
from gradcost.fit import solve
from gradcost.launch import ForkServer, Launch
from gradcost.launch.clock import Clock
from gradcost.launch.environment import callers_environment
from gradcost.launch.variants import run_variant
from gradcost.report.spec_text import spec_yaml
from gradcost.schema.answers import Fit
from gradcost.spec.fit import Question, parse_question

_ASKED = ("budget", "devices", "max_batch", "runs", "rung")


def fit(options: Namespace) -> int:
    question = question_of(options)
    check_writable("--save", options.save)
    with ProgressLine() as line:
        answer = (
            _on_service(question, options.url, line)
            if options.url
            else _here(question, factory_roots(options), line)
        )
    rung = answer.first_rung
    if options.save and (chosen := rung.way if rung else answer.best):
        options.save.write_text(spec_yaml(chosen.spec), encoding="utf-8")
    return show_fit(answer, options.json)


def question_of(options: Namespace) -> Question:
    spec, asked = spec_of(options), {name: getattr(options, name) for name in _ASKED}
    if options.budget is None and spec.gpu is None:
        raise SettingError(
            "fit needs to know how much memory there is. Give a card, as in --gpu rtx-4090, or a "
            "size, as in --budget 24GB."
        )
    if options.estimate and options.runs is None:
        asked["runs"] = 0
    return parse_question({"spec": spec.model_dump(mode="json"), **asked})


def _here(question: Question, roots: list[Path], line: ProgressLine) -> Fit:
    refuse_bundle(question.spec, "give --url")
    launch = Launch(
        spec=question.spec,
        clock=Clock(excuses_imports=False),
        tick=line.show,
        output=line.pass_on_once,
        memory_limit_bytes=settings.memory_limit_bytes(),
        roots=roots,
    )
    with ForkServer(callers_environment(), preload=True) as server:
        return solve(question, partial(run_variant, server, launch))


def _on_service(question: Question, url: str, line: ProgressLine) -> Fit:
    with Client(url) as client:
        handle = client.fit(**dict(question))
        print(f"Fit {handle.id}: {client.url}/jobs/{handle.id}", file=sys.stderr)
        return handle.wait(progress=lambda job: line.show(job.progress or job.status))
