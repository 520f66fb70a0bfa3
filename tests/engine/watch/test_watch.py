"""`gradcost.watch` around loops as people write them."""

import gc
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.data import DataLoader, TensorDataset

import gradcost
from benchmarks.yardstick import step_peak_bytes
from gradcost import Profile, RecordingError
from gradcost.engine.measure import current, schedule
from tests.support.measuring import line_of, short

WEIGHT_BYTES = 4 * (20 * 300 + 300 + 300 * 5 + 5)


def mlp():
    return nn.Sequential(nn.Linear(20, 300), nn.Tanh(), nn.Dropout(), nn.Linear(300, 5))


def train(steps, model=None, optimizer=None, each=lambda step: None):
    torch.manual_seed(0)
    model = model or mlp()
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for step in range(steps):
        x = torch.randn(64, 20)
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        each(step)
    return model


def watched(loop, steps=None):
    with gradcost.watch(steps) as w:
        loop()
    return w.profile


def modules_of(profile):
    return {f.module for f in profile.functions if f.kind == "module"}


def calls_of(profile, module):
    rows = (f for f in profile.functions if f.kind == "module" and f.module == module)
    return sum(f.calls for f in rows)


def nothing_is_left():
    hooks = nn.modules.module._global_forward_pre_hooks
    modes = torch._C._len_torch_function_stack()
    return not (hooks or modes or torch._C._autograd._profiler_enabled()) and gc.isenabled()


@pytest.fixture
def others_bytes():
    """What earlier tests have left in modules' globals is alive too."""
    with gradcost.watch() as w:
        gradcost.step()
    return w.profile.memory.peak_bytes


@pytest.mark.parametrize("steps", [2, 5, 10, 40])
def test_the_peak_is_the_sum_of_the_allocators_events(steps, others_bytes):
    expected = step_peak_bytes(lambda: train(4)) + others_bytes
    memory = watched(lambda: train(steps), steps).memory
    assert set(memory.peak_samples_bytes) == {memory.peak_bytes} == {expected}
    assert sum(memory.at_peak.values()) == sum(s.bytes for s in memory.at_peak_sites) == expected
    assert max(memory.peak_by_phase.values()) == memory.peak_by_phase[memory.peak_phase] == expected


def test_a_watch_that_begins_late_has_the_same_bytes():
    whole = watched(lambda: train(6)).memory
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    train(2, model, optimizer)
    late = watched(lambda: train(6, model, optimizer)).memory
    assert late.at_peak == whole.at_peak
    assert late.at_peak["optimizer"] == 2 * WEIGHT_BYTES + 4 * 4


def test_bytes_have_their_category_module_and_line():
    sites = watched(lambda: train(6)).memory.at_peak_sites
    found = {(s.category, s.module, short(s.source or ""), s.bytes) for s in sites}
    assert ("parameters", "0", line_of(mlp, "Linear"), 4 * (20 * 300 + 300)) in found
    assert ("inputs", None, line_of(train, "randn"), 4 * 64 * 20) in found
    assert ("activations", "1", line_of(train, "model(x)"), 4 * 64 * 300) in found


def test_watching_changes_no_result_and_lets_go_after_its_steps():
    def check(step):
        assert nothing_is_left() or step < 4

    with gradcost.watch(5) as w:
        model = train(12, each=check)
        assert len(w.profile.memory.resident_samples_bytes) <= 6
    torch.testing.assert_close(model.state_dict(), train(12).state_dict(), rtol=0, atol=0)
    assert not _global_optimizer_post_hooks


def test_a_gans_models_are_named_and_its_two_updates_are_one_step():
    rounds = []

    def loop():
        generator, critic = nn.Sequential(nn.Linear(4, 20)), mlp()
        optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
        for _ in range(20):
            rounds.append(current.watcher.is_done)
            for optimizer in optimizers:
                optimizer.zero_grad()
                critic(generator(torch.randn(8, 4))).sum().backward()
                optimizer.step()

    profile = watched(loop, 6)
    assert rounds.count(False) == 6
    assert (calls_of(profile, "generator.0"), calls_of(profile, "critic.3")) == (2, 2)
    assert profile.memory.at_peak["parameters"] == WEIGHT_BYTES + 4 * (4 * 20 + 20)


def test_a_teacher_and_its_student_are_told_apart_by_their_attributes():
    class Distiller:
        def __init__(self):
            self.teacher, self.student = mlp().requires_grad_(False), mlp()

        def fit(self):
            optimizer = torch.optim.SGD(self.student.parameters(), lr=0.1)
            for _ in range(4):
                x = torch.randn(8, 20)
                (self.student(x) - self.teacher(x)).square().mean().backward()
                optimizer.step()

    assert {"teacher.0", "student.0"} <= modules_of(watched(lambda: Distiller().fit()))


def test_an_optimizer_that_wraps_another_ends_one_step():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    model = mlp()
    profile = watched(lambda: train(7, model, Wrapper(torch.optim.Adam(model.parameters()))))
    assert (profile.spec.steps, profile.memory.at_peak["optimizer"]) == (7, 2 * WEIGHT_BYTES + 16)


def test_updates_inside_backward_end_one_step():
    def loop():
        model = mlp()
        for parameter in model.parameters():
            own = torch.optim.Adam([parameter])
            parameter.register_post_accumulate_grad_hook(
                lambda _, o=own: (o.step(), o.zero_grad())[1]
            )
        for _ in range(9):
            model(torch.randn(64, 20)).sum().backward()

    profile = watched(loop)
    assert (profile.spec.steps, calls_of(profile, "0")) == (9, 1)
    assert profile.memory.at_peak["optimizer"] == 2 * WEIGHT_BYTES + 16
    assert nothing_is_left()


def test_accumulated_batches_are_one_step_and_a_skipped_update_is_not_the_one_shown():
    def loop():
        model = mlp()
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.GradScaler("cpu")
        for step in range(12):
            for _ in range(3):
                loss = model(torch.randn(8, 20)).sum() * (torch.inf if step in (0, 10) else 1)
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    profile = watched(loop)
    assert (profile.spec.steps, calls_of(profile, "0")) == (10, 3)


def test_a_closure_runs_in_the_forward_phase():
    def loop():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            optimizer.step(lambda: model(torch.randn(8, 20)).exp().sum().backward())

    phases = {f.name: f.phase for f in watched(loop).functions}
    assert (phases["aten::exp"], phases["aten::addcdiv_"]) == ("forward", "optimizer")


@pytest.mark.parametrize("after_step", [3, 7, 10, 13])
def test_an_evaluation_between_steps_is_the_peak_when_it_is_larger(after_step):
    model = mlp()

    def evaluate(step):
        if step + 1 == after_step:
            with torch.no_grad():
                model(torch.randn(5000, 20))

    profile = watched(lambda: train(15, model, each=evaluate))
    largest = profile.memory.at_peak_sites[0]
    assert (short(largest.source), largest.bytes) == (line_of(evaluate, "5000"), 4 * 5000 * 300)
    assert any("peaks of the steps differ" in note for note in profile.notes)


@pytest.mark.parametrize("period", [5, 100])
def test_a_peak_in_a_timed_step_is_known_and_recorded_when_it_comes_again(period, others_bytes):
    def spike(step):
        torch.ones(1_000_000 * (step % period == 2))

    highest = step_peak_bytes(lambda: train(12, each=spike)) + others_bytes
    profile = watched(lambda: train(12, each=spike), 12)
    assert (profile.memory.highest_bytes, len(profile.memory.peak_samples_bytes)) == (highest, 11)
    is_told = any("Step 4 reached" in note for note in profile.notes)
    assert (profile.memory.peak_bytes == highest, is_told) == (period == 5, period == 100)


def test_an_inner_loops_optimizer_ends_no_step():
    def attack(_):
        delta = torch.zeros(20, requires_grad=True)
        inner = torch.optim.SGD([delta], lr=0.1)
        for _ in range(25):
            delta.sum().backward()
            inner.step()

    assert watched(lambda: train(4, each=attack)).spec.steps == 4


def test_a_batch_that_a_thread_made_gets_a_note():
    def loop():
        model = mlp()
        with ThreadPoolExecutor(1) as pool:
            for _ in range(3):
                model(pool.submit(torch.randn, 64, 20).result()).sum().backward()
                gradcost.step()

    assert any("given 5.1 kB that NumPy or another thread" in n for n in watched(loop).notes)


@pytest.mark.parametrize("steps", range(5, 16))
def test_a_loop_whose_memory_grows_has_timed_steps_however_long_it_is_watched(steps):
    kept = []
    profile = watched(lambda: train(steps, each=lambda _: kept.append(torch.ones(999))), steps)
    assert not [note for note in profile.notes if "Every step was recorded" in note]


def test_a_teachers_forward_pass_is_not_taken_for_an_evaluation():
    teacher = mlp()

    def teach(_):
        with torch.no_grad():
            teacher(torch.randn(8, 20))

    assert len(watched(lambda: train(10, each=teach), 10).time.samples_seconds) == 3


def test_weights_inside_a_mapped_file_are_parameters(tmp_path):
    save_file(mlp().state_dict(), tmp_path / "weights")

    def loop():
        with torch.device("meta"):
            model = mlp()
        model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
        train(6, model)

    profile = watched(loop)
    assert (profile.memory.at_peak["parameters"], profile.notes) == (WEIGHT_BYTES, [])
    # The file's header.
    assert 0 <= profile.memory.peak_bytes - watched(lambda: train(6)).memory.peak_bytes < 1000


def test_a_long_evaluation_is_recorded_in_part_and_training_after_it(monkeypatch):
    monkeypatch.setattr(schedule, "MOST_IDLE_CALLS", 100)
    model = mlp()

    def evaluate(step):
        with torch.no_grad():
            for _ in range(100 * (step == 0)):
                model(torch.randn(1, 20))
        for _ in range(200 * (step == 1)):
            torch.ones(1)

    expected = watched(lambda: train(3, model)).memory.peak_bytes
    model.zero_grad()
    profile = watched(lambda: train(3, model, each=evaluate))
    assert profile.memory.peak_samples_bytes == [expected, expected]
    assert any("Only a part of step 2" in note for note in profile.notes)
    assert nothing_is_left()


def test_a_loop_without_an_optimizer_says_where_its_steps_end():
    def loop():
        model, kept = mlp(), []
        for _ in range(5):
            kept.append(model(torch.randn(8, 20)).detach())
            gradcost.step()

    assert watched(loop).memory.leak_bytes_per_step == 4 * 8 * 5
    loop()


def test_a_loop_that_says_where_its_steps_end_is_not_counted_twice():
    assert watched(lambda: train(7, each=lambda _: gradcost.step())).spec.steps == 7


def test_steps_may_end_inside_the_loops_own_spans_and_modes():
    class Passing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    def loop():
        with torch.profiler.record_function("all"), gradcost.scope("epoch"), torch.device("cpu"):
            with Passing():
                train(3)
            assert not any(
                type(m) is Passing for m in torch.overrides._get_current_function_mode_stack()
            )
            train(3)

    assert watched(loop).spec.steps >= 3
    assert nothing_is_left()


def test_a_device_block_that_ends_in_a_recorded_step_takes_its_own_mode_with_it():
    def loop():
        with torch.device("cpu"):
            train(1)
        modes = torch.overrides._get_current_function_mode_stack()
        assert "DeviceContext" not in [type(mode).__name__ for mode in modes]
        train(2)

    watched(loop)
    assert nothing_is_left()


@pytest.mark.parametrize("workers", [0, 1])
def test_waiting_for_data_is_told_from_compute(workers):
    def loop():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for (x,) in DataLoader(TensorDataset(torch.randn(56, 20)), 8, num_workers=workers):
            model(x).sum().backward()
            optimizer.step()

    profile = watched(loop)
    wall = profile.time.wall_seconds
    assert sum(wall.values()) == pytest.approx(profile.time.recorded_seconds)
    loading = [own.seconds for own in profile.functions if own.phase == "data" and not own.depth]
    assert loading and wall["data"] == pytest.approx(sum(loading))
    assert wall["compute"] > 0 == wall["communication"]
    assert profile.memory.at_peak["inputs"] == 4 * 8 * 20


def test_a_forked_worker_records_nothing():
    class Asking(TensorDataset):
        def __getitem__(self, index):
            return nothing_is_left()

    with gradcost.watch():
        train(2)
        assert all(DataLoader(Asking(torch.zeros(2)), num_workers=1))


@pytest.mark.parametrize("way", ["model", "blocks", "function", "step"])
@pytest.mark.parametrize("is_warm", [True, False])
def test_a_compiled_model_is_not_compiled_again(way, is_warm):
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    def count(around):
        torch.compiler.reset()
        graphs = []
        options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}
        model = nn.Sequential(Block(20, 20), Block(20, 20))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for block in model if way == "blocks" else ():
            block.compile(**options)
        forward = {
            "model": torch.compile(model, **options),
            "function": torch.compile(lambda x: model(x).exp(), **options),
        }.get(way, model)

        def step():
            forward(torch.ones(4, 20)).sum().backward()
            optimizer.step()

        step = torch.compile(step, **options) if way == "step" else step
        for _ in range(2 * is_warm):
            step()
        result = around(lambda: [step() for _ in range(6)])
        step()
        return len(graphs), result

    graphs, profile = count(watched)
    assert graphs == count(lambda loop: loop())[0] > 0
    assert (profile.spec.steps, profile.time.wall_seconds["compile"]) == (6, 0)
    assert way != "blocks" or {"0", "1"} <= modules_of(profile)


def test_compiling_in_every_step_shows_in_the_wall_time():
    def compile_anew(step):
        torch.compiler.reset()
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    assert watched(lambda: train(3, each=compile_anew)).time.wall_seconds["compile"] > 0


@pytest.mark.parametrize("failing_step", [1, 3, 4])
def test_running_out_of_memory_tells_what_was_alive(failing_step):
    def loop():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(1, 9):
            output = model(torch.randn(64, 20))
            torch.empty(10**13 * (step == failing_step))
            output.sum().backward()
            optimizer.step()

    with pytest.raises(RuntimeError, match="allocate") as raised, gradcost.watch() as w:
        loop()
    memory = w.profile.memory
    request = memory.failed_request
    assert (request.bytes, request.step) == (4 * 10**13, failing_step)
    assert short(request.source) == line_of(loop, "torch.empty")
    assert memory.at_peak["parameters"] == WEIGHT_BYTES
    assert memory.at_peak["activations"] + memory.at_peak["other"] >= 3 * 4 * 64 * 300
    assert "Memory ran out" in raised.value.__notes__[0]
    assert nothing_is_left()


def test_the_figures_of_a_failure_are_not_called_those_of_the_largest_step():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="allocate"), gradcost.watch() as w:
        for rows in (64, 64, 640, 10**13):
            model(torch.randn(rows, 20)).sum().backward()
            optimizer.step()
    assert w.profile.memory.failed_request.step == 4
    assert not any("largest step" in note for note in w.profile.notes)


def test_a_checkpoint_plan_can_be_made_inside_a_watch():
    def loop():
        model, x = mlp(), torch.randn(64, 20)
        plan = gradcost.plan_checkpoints(model, lambda: model(x).sum(), policy="memory")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            with plan:
                loss = model(x).sum()
            loss.backward()
            optimizer.step()

    assert "0" in modules_of(watched(loop))


def test_its_own_memory_does_not_grow_with_the_steps():
    traced = {}

    def note(step):
        if step in (160, 2160):
            gc.collect()
            traced[step] = tracemalloc.get_traced_memory()[0]
        elif step == 110:
            tracemalloc.start()

    try:
        watched(lambda: train(2161, nn.Linear(20, 1), each=note))
    finally:
        tracemalloc.stop()
    # A step's time takes 8 bytes, and six steps are recorded.
    assert traced[2160] - traced[160] < 2000 * 32


def on_a_thread():
    thread = threading.Thread(target=train, args=[3])
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("loop", "words"),
    [(lambda: mlp()(torch.ones(20)), "gradcost.step"), (on_a_thread, "another Python thread")],
)
def test_without_a_step_there_is_no_profile(loop, words):
    with pytest.raises(RecordingError, match=words):
        watched(loop)
    assert nothing_is_left()


def test_a_loop_that_trains_without_an_optimizer_is_told_early(capsys):
    with gradcost.watch():
        for _ in range(10):
            mlp()(torch.ones(20)).sum().backward()
        assert "gradcost.step()" in capsys.readouterr().err


def test_a_second_watch_and_a_foreign_profiler_are_refused():
    with pytest.raises(RecordingError, match="already being watched"):
        watched(lambda: watched(lambda: None))
    with torch.profiler.profile(), pytest.raises(RecordingError, match="one at a time"):
        watched(lambda: None)
    with pytest.raises(gradcost.SpecError, match="steps"):
        gradcost.watch(steps=0)
    assert nothing_is_left()


def test_a_profile_is_saved_as_json_or_as_a_page(tmp_path):
    profile = watched(lambda: train(5))
    profile.save(tmp_path / "step.json")
    profile.save(str(tmp_path / "step.html"))
    assert Profile.model_validate(json.loads((tmp_path / "step.json").read_text())) == profile
    assert "Live bytes through the step" in (tmp_path / "step.html").read_text()
