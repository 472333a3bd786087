from workbench.dropin.timeline import NON_BLOCKING, Stream, Timeline
from workbench.emulator.sanitizer.footprint import READ, WRITTEN, Footprint, Piece


def test_a_loop_leaves_only_its_last_round_and_pushes_no_other_work_out():
    timeline, first, second = Timeline(""), Stream(NON_BLOCKING), Stream(NON_BLOCKING)
    once, *looped = (
        Footprint((Piece.of_range(start, stop, use),), "work")
        for start, stop, use in ((0, 8, WRITTEN), (0, 8, READ), (0, 7, WRITTEN), (8, 16, WRITTEN))
    )
    timeline.add(first, once)
    for _ in range(100):
        before_the_round = timeline.now(first)
        for footprint in looped:
            timeline.add(first, footprint)

    def running():
        return [id(footprint.pieces) for footprint in timeline.beside(second)]

    assert running() == [id(footprint.pieces) for footprint in (once, *looped)]
    timeline.order(second, before_the_round)
    assert running() == [id(footprint.pieces) for footprint in looped]
