from count_results import count

REPORT = """<testsuites><testsuite>
<testcase/><testcase><system-out/></testcase>
<testcase><failure/></testcase><testcase><error/></testcase><testcase><skipped/></testcase>
</testsuite></testsuites>"""


def test_errors_and_missing_reports_are_failures_and_skips_are_not_passes(tmp_path):
    (tmp_path / "test.xml").write_text(REPORT)
    assert count([tmp_path / "test.xml", tmp_path / "missing.xml"]) == (2, 3)
