from tests.benchmarks.server_soak import soak


def test_a_small_soak():
    report = soak(requests=240, clients=24, questions=20)
    assert report["problems"] == []
    assert report["requests"] == {"good": 160, "bad": 40, "hung up": 40}
    assert report["cancelled"] > 0
