from benchmarks.soak.run import run_soak


def test_run_soak_accounts_for_every_request(bundle, tmp_path):
    """`make soak` runs the same checks for ten minutes."""
    summary, _, _ = run_soak(bundle, tmp_path, seconds=15, requests_per_second=15, fault_interval=0.3)
    assert summary["valid requests"] + summary["invalid requests"] + summary["abandoned requests"] == 225
    assert summary["slowly read requests"] and summary["cold bursts"]
