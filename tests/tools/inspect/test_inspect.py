"""The page, in headless Chromium."""

import os
import shutil

import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

import stepwell
from support.models import graph
from support.networks import small_network

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = '</script><img src=x onerror="document.title=1"> loc("a") $index <!--'


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        # Chromium refuses to run as root with its sandbox on.
        yield playwright.chromium.launch(
            executable_path=path, args=QUIET, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def inspect(browser, command, tmp_path):
    page, problems = (
        browser.new_context(offline=True, viewport={"width": 1400, "height": 900}).new_page(),
        [],
    )
    page.on("pageerror", problems.append)
    page.on("console", problems.append)
    page.on(
        "request", lambda request: request.url.endswith("report.html") or problems.append(request)
    )

    def opened(model, flags="", name="m.onnx"):
        onnx.save(model, name)
        command(f"inspect -o report.html {flags}", name)
        page.goto((tmp_path / "report.html").as_uri())
        expect(page.locator("#lines")).to_contain_text("func.func @main")
        return page

    yield opened
    page.close()
    assert problems == []


def click(page, column, text):
    page.locator(f"{column} button", has_text=text).first.click()
    expect(page.locator("#listing")).to_have_attribute("aria-busy", "false")


def test_the_passes_are_listed_in_order_with_times_ir_and_diffs(inspect):
    page = inspect(small_network().model)
    expect(page.locator("#items .name")).to_have_text(
        ["imported", *(each.label for _, each in stepwell.standard_pipeline().steps)]
    )
    expect(page.locator("#items .time").first).to_contain_text("ms")
    click(page, "#items", "hoist-weights")
    expect(page.locator("#lines .symbol").first).to_have_text("@prepare")
    expect(page.locator("#lines .added")).to_have_count(0)
    page.check("#diff")
    expect(page.locator("#lines .added").first).to_contain_text("@prepare")


def test_a_node_is_followed_through_every_stage(inspect):
    page = inspect(small_network().model)
    page.fill("#filter", "maxpool")
    expect(page.locator("#nodes button")).to_have_count(1)
    click(page, "#nodes", "pool")
    for name in "imported", "assign-layouts", "fuse-kernels", "plan-memory":
        click(page, "#items", name)
        expect(page.locator("#lines .followed").first).to_be_visible()
    expect(page.locator("#lines .followed", has_text="call @reduce")).to_have_count(1)
    click(page, "#tabs", "Kernels")
    expect(page.locator("#details h2")).to_contain_text("reduce_")
    page.select_option("#steps select", "assembly")
    expect(page.locator("#lines")).to_contain_text(".text")


def test_a_kernel_shows_its_nodes_memory_schedule_and_why_not_winograd(inspect):
    page = inspect(small_network().model)
    click(page, "#tabs", "Kernels")
    click(page, "#nodes", "strided")
    why = "no Winograd: the direct algorithm is estimated to be faster"
    for fact in "leak LeakyRelu", "float32[1, 7, 7, 16]", "arena", "rows=", why:
        expect(page.locator("#details")).to_contain_text(fact)
    assert page.locator(".graph circle").count() == page.locator(".graph button").count()
    assert page.locator(".graph path.near").count() >= 2
    page.select_option("#steps select", "emit-kernels")
    expect(page.locator("#lines")).to_contain_text("arith.constant")


def test_a_gpu_kernel_goes_down_to_ptx(inspect):
    page = inspect(
        graph("float[64,64] x, float[64,64] w_", "y = MatMul (x, w_)").model,
        "--target cuda:sm_90 --precision fp16",
    )
    click(page, "#tabs", "Kernels")
    click(page, "#items", "contraction")
    expect(page.locator("#details")).to_contain_text("engine=wgmma")
    page.select_option("#steps select", "PTX")
    expect(page.locator("#lines")).to_contain_text(".target sm_90a")


def test_only_the_lines_in_view_are_elements(inspect):
    page = inspect(small_network().model)
    page.locator("#listing").evaluate("listing => listing.scrollTop = listing.scrollHeight")
    expect(page.locator("#lines")).to_contain_text("return")
    assert page.locator("#lines > div").count() < 60


def test_names_from_a_model_are_text(inspect):
    model = graph("float[4] x", "y = Neg (x)").model
    model.graph.node[0].name = model.graph.input[0].name = model.graph.node[0].input[0] = MARKUP
    page = inspect(model, name="<b>m.onnx")
    click(page, "#nodes", "Neg")
    expect(page.locator("#lines .followed").first).to_be_visible()
    click(page, "#tabs", "Kernels")
    expect(page.locator("#nodes .name")).to_have_text(MARKUP)
    expect(page.locator("#details td", has_text=MARKUP)).to_have_count(1)
    assert (page.locator("img, b").count(), page.title()) == (0, "<b>m.onnx: Stepwell")


def test_a_model_with_no_kernels(inspect):
    page = inspect(graph("float[0] x", "y = Neg (x)").model)
    click(page, "#tabs", "Kernels")
    expect(page.locator("#summary")).to_contain_text("0 kernel calls")


def test_open_dimensions_have_their_names_and_bytes_are_at_the_typical_sizes(inspect):
    source = graph("float[batch,8] x, float[8,4] w_", "[product] y = MatMul (x, w_)").model
    page = inspect(source, "--typical batch=10")
    expect(page.locator("#summary")).to_contain_text("typical batch=10")
    click(page, "#tabs", "Kernels")
    click(page, "#items", "product")
    for fact in "float32[batch, 8]", "0 + 320 bytes", "640 FLOP":
        expect(page.locator("#details")).to_contain_text(fact)
