"""Each kind of layer, against the definitions computed with dense Jacobians."""

import pytest

import gradcost
from tests.support import chains
from tests.support.dense_curvature import (
    FLAGS,
    MODES,
    Definitions,
    assert_blocks_match,
    whole_blocks,
)


def averaged(case, mode, flags):
    return gradcost.hbp(
        *case, mode=mode, average_input_jacobian=flags[0], average_parameter_jacobian=flags[1]
    )


def assert_follows_the_definitions(case, settings):
    definitions = Definitions(*case)
    for mode, flags in settings:
        blocks = (
            averaged(case, mode, flags) if flags else gradcost.hbp(*case, mode=mode, exact=True)
        )
        assert_blocks_match(blocks, definitions.blocks(mode, flags))


EACH_ONCE = [*zip(MODES, FLAGS, strict=True), ("abs", None), ("hessian", None)]


@pytest.mark.parametrize("name", chains.ACTIVATIONS)
def test_any_elementwise_activation_is_one_layer(name):
    assert_follows_the_definitions(chains.chain(chains.with_activation(name)), EACH_ONCE)


@pytest.mark.parametrize("name", chains.ELEMENTWISE)
def test_each_layer_follows_the_definitions(name):
    assert_follows_the_definitions(chains.chain(chains.ELEMENTWISE[name]), EACH_ONCE)


@pytest.mark.parametrize("name", chains.GENERAL)
def test_a_block_of_ops_is_one_layer(name):
    settings = [(mode, flags) for mode in ("ggn", "hessian") for flags in FLAGS[1:3]]
    assert_follows_the_definitions(chains.chain(chains.GENERAL[name]), settings)


@pytest.mark.parametrize("name", [*chains.ELEMENTWISE, *chains.GENERAL])
def test_on_one_sample_the_recursion_gives_autograds_hessian(name):
    case = chains.chain((chains.ELEMENTWISE | chains.GENERAL)[name], samples=1)
    assert_blocks_match(gradcost.hbp(*case, mode="hessian"), whole_blocks(*case, "hessian"))


@pytest.mark.parametrize("seed", range(24))
def test_random_chains_follow_the_definitions(seed):
    mode, flags = MODES[seed % 4], FLAGS[seed // 4 % 4]
    assert_follows_the_definitions(chains.random_chain(seed), [(mode, flags), (mode, None)])
