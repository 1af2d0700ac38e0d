import pytest
import torch


@pytest.fixture
def side(module):
    return module.Stream()


@pytest.fixture
def fetch(device, module, side):
    def copy_on_side_stream():
        with module.stream(side):
            return torch.ones(4).pin_memory().to(device, non_blocking=True)

    return copy_on_side_stream


def test_a_stream_is_current_only_inside_its_context(module, side):
    with module.stream(side):
        assert module.current_stream() == side != module.default_stream()
    assert module.current_stream() == module.default_stream()


def test_only_timing_events_measure_time(module):
    start, end, untimed = module.Event(enable_timing=True), module.Event(True), module.Event()
    for event in (start, end, untimed):
        event.record()
    assert start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(untimed)


def test_reading_before_a_wait_is_a_race(fetch):
    batch = fetch()
    with pytest.raises(RuntimeError, match=r"reads a tensor on the default stream .* wait_stream"):
        batch + 1


@pytest.mark.parametrize(
    "wait",
    [
        lambda module, side: module.current_stream().wait_stream(side),
        lambda module, side: module.current_stream().wait_event(side.record_event(module.Event())),
        lambda module, side: side.record_event().wait(),
        lambda module, side: side.synchronize(),
        lambda module, side: module.synchronize(),
    ],
)
def test_any_wait_orders_what_came_before_it_and_no_more(module, side, fetch, wait):
    earlier = fetch()
    wait(module, side)
    later = fetch()
    assert earlier.sum().item() == 4
    with pytest.raises(RuntimeError, match="Stream race"):
        later.sum()


def test_overwriting_what_another_stream_reads_is_a_race(device, module, side):
    buffer = torch.zeros(4, device=device)
    side.wait_stream(module.current_stream())
    buffer + 1
    with module.stream(side):
        buffer + 2
        with pytest.raises(RuntimeError, match=r"writes a tensor .* may still be reading"):
            buffer.add_(1)


def consume(module, side, batch):
    module.current_stream().wait_stream(side)
    return batch + 1


def test_freeing_without_record_stream_is_a_race(module, side, fetch):
    consume(module, side, fetch())
    with pytest.raises(RuntimeError, match="record_stream"):
        fetch()


def test_record_stream_or_a_wait_makes_freeing_safe(module, side, fetch):
    batch = fetch()
    batch.record_stream(module.current_stream())
    total = consume(module, side, batch)
    del batch
    total += consume(module, side, fetch())
    side.wait_stream(module.current_stream())
    total += consume(module, side, fetch())
    assert total.tolist() == [6] * 4
