"""The HTML report, in a real browser. Each test leaves a screenshot in its temporary folder."""

import os
import re
import shutil
from collections import OrderedDict

import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.by import By
from torch import nn

import fxnan

MARKUP = "</title></svg></style><img src=x onerror=\"document['title']='ran'\"><script>alert(1)</script>&amp;"


class Ratio(nn.Module):
    def forward(self, x):
        total = x.relu().sum()
        return (x / total).mean()  # </pre><img src=x>


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x + (x * self.scale).tanh()


@pytest.fixture(scope="module")
def browser():
    if (driver := shutil.which("chromedriver")) is None:
        pytest.skip("scripts/fetch-test-tools installs a browser")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--disable-dev-shm-usage", *["--no-sandbox"] * (os.getuid() == 0)):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


@pytest.fixture
def show(browser, tmp_path):
    def opened(html, width=1200):
        (page := tmp_path / "report.html").write_text(html, encoding="utf-8")
        browser.set_window_size(width, 1800)
        browser.get(page.as_uri())
        browser.save_screenshot(tmp_path / "report.png")
        return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)

    return opened


def texts(elements):
    return [each.text for each in elements]


def test_the_path_has_a_range_on_each_edge_beside_its_line(show):
    find = show(fxnan.analyze(Ratio(), torch.rand(4), ranges={"x": (-1, 2)}).to_html())
    assert texts(find(".node")) == ["input `x`", "relu", "sum", "div", "mean", "the loss"]
    edges = texts(find(".edge"))
    assert edges[:3] == ["[-1, 2]", "[0, 2]", "[0, 8]"]
    assert [edge.endswith("NaN") for edge in edges[3:]] == [True, True]
    (node,), (mark,) = find(".hazard .node"), find(".hazard mark")
    assert mark.text == "x / total"
    assert mark.rect["x"] > node.rect["x"] + node.rect["width"]
    assert abs(mark.rect["y"] - node.rect["y"]) < node.rect["height"]
    find("summary")[0].click()
    assert not node.is_displayed()


def test_the_plot_sets_ranges_against_each_dtypes_limit(show):
    def step(x):
        return (x.half() + 1).float() * 1e6

    find = show(fxnan.analyze(step, torch.rand(4), ranges={"x": (0, 1)}).to_html())
    labels = {each.text: each.rect["y"] + each.rect["height"] / 2 for each in find("svg text")}
    tops = [each.rect["y"] for each in find(".band")]
    assert tops[0] > labels["float16 max"] > tops[-1] > labels["float32 max"]
    assert not find(".spoiled")


@pytest.mark.parametrize("form", ["to_html", "_repr_html_"])
def test_names_and_source_stay_text_and_nothing_is_fetched(show, browser, form):
    report = fxnan.analyze(nn.Sequential(OrderedDict({MARKUP: Ratio()})), torch.rand(4))
    find = show(getattr(report, form)() + "<details id=outside></details>")
    assert not find("img, script, link, iframe, [src]")
    assert browser.title != "ran"
    assert MARKUP in find(".fxnan")[0].text
    assert "# </pre><img src=x>" in find(".fxnan")[0].text
    assert find("#outside")[0].value_of_css_property("border-left-width") == "0px"


@pytest.mark.slow
def test_ten_thousand_nodes_make_a_short_page(show, browser):
    blocks = [Block() for _ in range(1100)]
    report = fxnan.analyze(nn.Sequential(*blocks[:900], Ratio(), *blocks[900:]), torch.rand(3), confirm=False)
    assert sum(map(int, re.findall(r"\d+", report.subject))) > 10_000
    for width in (500, 1200):
        find = show(html := report.to_html(), width)
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert len(html) < 150_000
    assert len(find("*")) < 2000
    assert len(find("details:first-of-type .gap")) == 2
    assert find(".spoiled")


@pytest.mark.filterwarnings("ignore::fxnan.GrowthWarning")
def test_a_runs_timeline_marks_its_warning_and_its_fault(show, tmp_path):
    model, x = nn.Sequential(OrderedDict([(MARKUP.replace(".", ""), nn.Linear(4, 4))])), torch.randn(16, 4)
    optimizer = torch.optim.SGD(model.parameters(), 5)
    with pytest.raises(fxnan.NonFiniteError), fxnan.run(output=tmp_path / "run.html"):
        while True:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    find = show((tmp_path / "run.html").read_text())
    titles = texts(find("h3"))
    starts = ["loss", "loss in the last steps", "loss under each remedy", "gradient norm", "learning rate"]
    assert all(map(str.startswith, titles, starts)) and MARKUP in titles[5]
    assert not find("img, script")
    for figure in find("svg"):
        warning, fault = (
            figure.find_element(By.CSS_SELECTOR, f".moment.{each} line").rect["x"] for each in ("warning", "error")
        )
        curve = figure.find_element(By.TAG_NAME, "polyline").rect
        assert curve["x"] < warning < fault and curve["x"] + curve["width"] <= fault + 2
