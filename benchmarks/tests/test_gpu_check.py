from benchmarks.gpu_check import Step, run_steps


def test_run_steps_continues_after_failure_and_timeout(tmp_path):
    steps = {
        "fails": Step(["json.tool", str(tmp_path / "missing.json")], 60, is_timed=False),
        "hangs": Step(["timeit", "-n", "1", "import time; time.sleep(600)"], 0.5),
        "passes": Step(["calendar", "2027", "1"], 60),
    }
    report_path = tmp_path / "report.md"
    assert not run_steps(steps, report_path, "hardware")
    report = report_path.read_text()
    for text in ("| fails | FAILED |", "missing.json", "| hangs | TIMED OUT |", "| passes | passed |", "January 2027"):
        assert text in report
    assert run_steps({"passes": steps["passes"]}, report_path, "hardware")
