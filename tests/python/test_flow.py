import numpy as np
import pytest

import shoal
import shoal.numpy as jnp
from shoal import flow


def counter():
    x = flow.placeholder(jnp.float32, [None])
    total = flow.Variable(0.0, "total")
    return {"x": x, "add": total.assign_add(x.sum()), "total": total, "saver": flow.Saver()}


def test_a_session_feeds_fetches_saves_and_restores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = flow.Graph(counter)
    handles = graph.handles
    with flow.Session(graph) as session:
        session.initialize()
        assert session.run([handles["add"]], {handles["x"]: [1, 2]}) == [3]
        assert session.run(handles["add"], {handles["x"]: np.ones(4)}) == 7
        session.save(handles["saver"], "saved")
    with pytest.raises(ValueError, match="closed"):
        session.initialize()
    with flow.Session(graph) as session:
        session.restore(handles["saver"], "saved")
        assert session.run(handles["total"]) == 7


def test_workers_of_a_cluster_train_one_variable():
    def replica(task):
        with shoal.device_scope(flow.replica_device_setter(worker_device=f"/job:worker/task:{task}")):
            weight = flow.Variable(0.0, "weight")
            gradient = shoal.grad(lambda w: (w - 4) ** 2)(weight)
            return flow.apply_gradients(shoal.optim.sgd(0.25), weight, gradient), weight

    ps, *workers = flow.Server.local_cluster({"ps": 1, "worker": 2})
    seen = []
    for task, server in enumerate(workers):
        graph = flow.Graph(lambda task=task: replica(task))
        session = flow.Session(graph, server.target)
        session.initialize()
        session.run(graph.handles[0])
        seen.append(session.run(graph.handles[1]))
    assert seen == [2, 3]
    ps.stop()
    with pytest.raises((shoal.TaskLost, TimeoutError)):
        session.run(graph.handles[1], timeout=0.5)


def test_a_queue_of_a_graph_is_filled_from_a_dataset():
    def build():
        queue = flow.FIFOQueue(4, [bytes])
        return queue.enqueue(flow.Iterator("names", [bytes]).get_next()), queue.dequeue()

    graph = flow.Graph(build)
    put, take = graph.handles
    session = flow.Session(graph, datasets={"names": shoal.data.Dataset.from_tensor_slices(["cod"])})
    session.run(put)
    assert session.run(take) == [b"cod"]
    with pytest.raises(shoal.OutOfRange):
        session.run(put)
