"""Sharing a cluster's resources between concurrent studies."""

from dataclasses import replace

from tuner.execution.resources import (
    IDLE_POLL_COUNT,
    ClusterState,
    ResourceAllocator,
    ResourceOptions,
    Resources,
)


def test_allocator_exceeds_its_fair_share_only_after_resources_stay_idle():
    busy_state = ClusterState({"node": Resources(cpu=8, gpu=2)}, study_count=2)
    allocator = ResourceAllocator(ResourceOptions(), 1, 0, busy_state)
    fair_share = [allocator.get_required_resources()]
    decisions = []
    for _ in range(IDLE_POLL_COUNT):
        allocator.update_cluster_state(replace(busy_state, free_resources=Resources(cpu=7, gpu=1)))
        decisions.append(allocator.can_admit_run(fair_share))
    assert not decisions[0]  # The other study's pending request must get a GPU that was just freed.
    assert decisions[-1]
    allocator.update_cluster_state(busy_state)
    assert not allocator.can_admit_run(fair_share)
