"""Measure both sides on this machine, from one warm fork server."""

from collections.abc import Callable, Sequence

from gradcost import settings
from gradcost.bot.gate import Measured
from gradcost.bot.measurer import Setting, Task
from gradcost.bot.trees import Tree
from gradcost.errors import GradcostError
from gradcost.launch import ForkServer, Launch, supervise
from gradcost.launch.environment import callers_environment
from gradcost.schema.checkout import Checkout
from gradcost.schema.job import Failure

# The bot's own. The model's code has no use for them.
_TOKENS = ("GITHUB_TOKEN", "GH_TOKEN", "GITLAB_TOKEN", "GRADCOST_TOKEN")


class LocalMeasurer:
    is_local = True

    def __init__(self, show: Callable[[str], object], output: Callable[[bytes], object]) -> None:
        """torch loads from now on, while git does its work."""
        self._show, self._output = show, output
        environment = {n: v for n, v in callers_environment().items() if n not in _TOKENS}
        self._server = ForkServer(environment, preload=True)

    def measure(self, tree: Tree, tasks: Sequence[Task], setting: Setting) -> list[Measured]:
        other = setting.working_tree if tree.side == "base" else None
        checkout = Checkout.of(tree.root, tree.files, setting.directory, setting.roots, other)
        return [self._one(task, checkout, tree.side) for task in tasks]

    def _one(self, task: Task, checkout: Checkout, side: str) -> Measured:
        launch = Launch(
            spec=task.spec,
            tick=lambda progress: self._show(f"{task.spec.name}, {side}: {progress}"),
            output=self._output,
            memory_limit_bytes=settings.memory_limit_bytes(),
            roots=checkout.factory_roots(task.folder),
            checkout=checkout,
        )
        try:
            outcome = supervise(self._server, launch)
        except GradcostError as error:
            return Measured(failure=Failure.of(error))
        return Measured(failure=outcome.failure) if outcome.failure else Measured(outcome.profile)

    def close(self) -> None:
        self._server.close()
