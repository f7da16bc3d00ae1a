from support import ROOT, run_script


def test_the_pipelines_match_numpy(device):
    path = ROOT / "examples" / "pipelines.py"
    output = run_script(f"import runpy; runpy.run_path({str(path)!r}, run_name='__main__')", device)
    assert output == f"8 pipelines of 100000 elements on {device} match NumPy\n"
