"""The two ways in which a token gets its rotary angles."""

import pytest
import torch

from tailrace.wire.errors import TailraceError
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.rotary import MRope, RotaryEmbedding, read_rope_parameters
from tailrace_engine.messages import Placeholder, SamplingParams
from tailrace_engine.multimodal.mrope import MRopePositions, SequencePositions
from tailrace_engine.step_plan import NewRow, Span

CPU = torch.device("cpu")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


def frame(start, rows, columns, time=None):
    return Placeholder(start, rows * columns, b"", None, "image", grid=(rows, columns), frame_time=time)


def test_positions_of_an_image_and_a_video():
    embedded = Placeholder(0, 1, b"", None)
    positions = SequencePositions.of([embedded, frame(1, 2, 2), frame(6, 1, 2), frame(8, 1, 2, time=5)])
    image, video = [[1, 1, 1], [1, 1, 2], [1, 2, 1], [1, 2, 2]], [[4, 4, 4], [4, 4, 5], [9, 4, 4], [9, 4, 5]]
    expected = [[0, 0, 0], *image, [3, 3, 3], *video, [10, 10, 10], [11, 11, 11]]
    for start in range(12):
        for stop in range(start + 1, 13):
            assert positions.between(start, stop).tolist() == expected[start:stop]


@pytest.mark.parametrize(
    ("settings", "head_size", "sections", "interleaved"),
    [
        ({"type": "mrope"}, 128, (16, 24, 24), False),
        (YARN, 128, (24, 20, 20), True),
        (YARN | {"partial_rotary_factor": 0.25}, 256, (11, 11, 10), True),
    ],
)
def test_text_has_the_same_bits_in_a_steps_table_as_in_the_models(settings, head_size, sections, interleaved):
    rope = read_rope_parameters({"rope_scaling": settings}, theta=5e6, partial_factor=1.0)
    table = RotaryEmbedding(rope, head_size, 8192, CPU).cos_sin
    mrope = MRope(rope, head_size, sections, interleaved=interleaved)
    for positions in torch.randperm(8192, generator=torch.Generator().manual_seed(0)).tensor_split(
        [1, 4, 41]
    ):
        assert torch.equal(mrope.cos_sin(positions[:, None].expand(-1, 3)), table[positions])


def test_only_images_and_positions_past_the_table_need_a_steps_own():
    rope = read_rope_parameters({})
    extension = MRopePositions(MRope(rope, 16, (2, 3, 3), interleaved=False), 100, CPU)

    def admit(row, *placeholders):
        extension.set_row(NewRow(row, [], {}, 0, SamplingParams(max_tokens=1), placeholders=placeholders), [])

    def prepared(*spans):
        extension.prepare([Span(*span, True) for span in spans], context := ForwardContext(()))
        deltas = context.position_deltas
        return context.cos_sin is not None, None if deltas is None else deltas.tolist()

    admit(0, frame(2, 3, 4))
    admit(1, frame(0, 1, 1), frame(1, 1, 1, time=90))
    assert prepared((2, 7, 1)) == (False, None)
    assert prepared((2, 7, 1), (0, 14, 2), (1, 10, 1)) == (False, [0, -8, -8, 89])
    assert prepared((2, 7, 1), (0, 13, 2)) == (True, [-7, -12, -12])
    assert prepared((1, 11, 1)) == (True, [-11])
    admit(0)
    assert prepared((0, 13, 2)) == (False, None)


@pytest.mark.parametrize("sections", [[4, 4], [2, 3, 4]])
def test_sections_that_do_not_fit_the_heads_are_refused(sections):
    rope = read_rope_parameters({"rope_scaling": {"mrope_section": sections}})
    with pytest.raises(TailraceError, match=r"mrope_section .* must share 8 frequencies"):
        MRope(rope, 16, (2, 3, 3), interleaved=False)
