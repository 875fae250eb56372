import csv
import json
import os
import shutil
import statistics
from pathlib import Path

import pytest
import torch

import toys
from harness import ACCURACY, STORE, config, plan, run_job, train
from stagewise.report.page import write_report
from stagewise.store.attempts import Attempt, save_attempt

HOSTILE = '=</title></svg><img src="x" onerror="document.title=1">'


def finish(settings):
    folder, made = train(settings), plan(settings)
    for stage in made.stages:
        run_job("convert", stage)
        run_job("validate", stage)
    return folder, made


def test_the_summary_gives_mean_and_spread_over_seeds():
    write_report(STORE, finish(config(sweep={"seed": [0, 1, 2], "version": ["-x"]}))[1])
    *runs, mean, spread = csv.DictReader(Path("results/toy/summary.csv").read_text().splitlines())
    losses = [
        json.loads(Path(f"results/toy/seed={n},version=-x/a/validation.json").read_text())["metrics"]["loss"]
        for n in range(3)
    ]
    assert [float(row["validation/loss"]) for row in (*runs, mean, spread)] == pytest.approx(
        [*losses, statistics.mean(losses), statistics.stdev(losses)]
    )
    assert (mean["seed"], spread["seed"], mean["version"]) == ("mean", "std", "'-x")
    assert Path("results/toy/report.html").read_text().count("<title>seed=2,version=-x</title>") == 2


@pytest.mark.slow
def test_a_million_steps_give_a_small_page_that_keeps_a_spike():
    folder, made = finish(config())
    folder.metrics.write_text(
        "step,loss\n" + "".join(f"{n},{900 if n == 777_777 else 1 + n % 7}\n" for n in range(1, 10**6))
    )
    write_report(STORE, made)
    page = Path("results/toy/report.html").read_text()
    assert len(page) < 40_000
    assert ">100</text>" in page


@pytest.mark.slow
def test_the_page_opens_in_chromium_with_no_error_and_no_request():
    from selenium import webdriver

    torch.save({**toys.Net().state_dict(), HOSTILE: torch.ones(1)}, "a.pt")
    stages = [{"name": "a", "steps": 6}, {"name": "b", "steps": 6, "version": HOSTILE}]
    folder, made = finish(
        config(init="a.pt", metrics={HOSTILE: ACCURACY["accuracy"]}, validation={"every_steps": 3}, stages=stages)
    )
    save_attempt(folder, Attempt(number=2, first_step=8, step=12, gpus=4, seconds=1800))
    write_report(STORE, made)
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = (
        "headless",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
    )
    for flag in (*quiet, *(["no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    url = Path("results/toy/report.html").resolve().as_uri()
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get(url)
        assert browser.get_log("browser") == []
        events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
        asked = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
        assert {one["request"]["url"] for one in asked if one["documentURL"] == url} <= {url, "data:,"}
        counts = [
            len(browser.find_elements("css selector", part))
            for part in ("img", "figure", ".stage", ".restart", "#dag g")
        ]
        assert counts == [0, 3, 6, 3, 7]
        text = browser.find_element("tag name", "body").text
    for expected in (f"version: none → {HOSTILE}", "2.00 GPU hours", "1 unexpected", "learning rate"):
        assert expected in text
