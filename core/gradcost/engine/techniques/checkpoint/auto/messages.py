"""What `auto_checkpoint` says where it cannot plan, or cannot vouch for the budget."""

OUT_OF_REACH = (
    "With this batch the lowest step peak that can be reached is {}, which is over the step_budget "
    "of {}. Training goes on at that peak. Raise the budget, or use smaller batches."
)
WENT_OVER = (
    "A step took {}, which is over the step_budget of {}, because of work that planning did not "
    "see, such as the loop's own loss. Later steps are planned with room for that."
)
LOSS_UNKNOWN = (
    "The loop computes the loss, and its step cannot be measured, because {}. The plan leaves room "
    "for a cross-entropy over the model's output. A larger loss goes over the step_budget. To have "
    "it planned too, give auto_checkpoint a module that returns the loss."
)
GREW_BY_VALUES = (
    "This forward pass computed more than the one that was planned, though its tensors are no "
    "larger, so the step may go over the step_budget. Its work depends on values or on chance. "
    "Lower the budget to leave room, or put the largest batch first."
)
SEVERAL_PASSES = (
    "Several forward passes are waiting for one backward pass, and the earlier ones were planned "
    "without the later, so this step may go over the step_budget. Later steps are planned for all."
)
GRAPH_KEPT = (
    "The loop has begun to use create_graph or retain_graph, which holds what the plan would free, "
    "so that step may have gone over the step_budget. The next step is measured."
)
NOT_PLANNED_AGAIN = (
    "This step is larger than those that were planned, and may go over the step_budget. It cannot "
    "be planned while a profiler or a recording is running. Let such a step run outside it first."
)
BYPASSED = (
    "The model was trained without a plan, or not at all, since auto_checkpoint saw no call of it "
    "in training mode. Call model.train(), and pass the very module that the loop calls, such as "
    "trainer.model under PEFT. A call of model.forward is not seen, nor are the copies that "
    "nn.DataParallel or a spawned process runs."
)
UNCOMPILED = (
    "Under auto_checkpoint, a model that is compiled as a whole runs eagerly. Compile its blocks."
)
NO_PROFILER = (
    "auto_checkpoint needs torch's profiler to plan. Let the first training step run before you "
    "start yours, or measure with gradcost.watch."
)
NESTED = (
    "A model under auto_checkpoint calls another such model. Keep only the outer block, whose plan "
    "covers both."
)
ITERATOR = (
    "The model is given an iterator, which planning would use up. Pass it the batch itself, or use "
    "plan_checkpoints."
)
