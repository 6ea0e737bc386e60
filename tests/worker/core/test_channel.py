import socket

import msgspec
import numpy as np
import pytest
import torch

from tailrace_worker.core.main import SHARED_FROM_BYTES, Framer


class Message(msgspec.Struct):
    embeds: np.ndarray | None = None
    others: list = []


@pytest.fixture
def sockets():
    left, right = socket.socketpair()
    with left, right:
        yield left, right


@pytest.mark.parametrize("rows", [0, 3, SHARED_FROM_BYTES])
def test_tensors_arrive_bit_for_bit_and_large_ones_stay_out_of_the_frame(sockets, rows):
    sender, receiver = (Framer(end, Message) for end in sockets)
    embeds = np.random.default_rng(0).random((2, rows), np.float32).T
    others = [np.array([1, 2, 3], np.int8), torch.tensor([1.5, -3.0], dtype=torch.bfloat16), np.array(2.5)]
    data = sender.frame(Message(embeds, others)) + sender.frame(Message()) + sender.frame(Message(embeds + 1))
    assert len(data) < 500

    first, second, third = (message for byte in data for message in receiver.feed(bytes([byte])))
    np.testing.assert_array_equal(first.embeds, embeds, strict=True)
    np.testing.assert_array_equal(third.embeds, embeds + 1, strict=True)
    assert [item.tolist() for item in first.others] == [[1, 2, 3], [1.5, -3.0], 2.5]
    assert second == Message()


def test_large_tensors_go_in_the_frame_while_the_other_end_is_far_behind(sockets):
    sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    sender, receiver = (Framer(end, Message) for end in sockets)
    frames = [sender.frame(Message(np.full(SHARED_FROM_BYTES, n, np.uint8))) for n in range(40)]
    assert len(frames[0]) < SHARED_FROM_BYTES < len(frames[-1])
    received = [message.embeds for frame in frames for message in receiver.feed(frame)]
    assert [set(array.tolist()) for array in received] == [{n} for n in range(40)]
