"""The OHIF viewer in headless Chromium, backed by Orthanc. `.ci/ohif` unpacks it into the directory DICOM_AI_OHIF."""

import io
import itertools
import json
import os
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

from tests.peers import find_program, run_orthanc, skip_missing_dependency, wait_until

CONFIG = {
    "routerBasename": "/",
    "extensions": [],
    "modes": [],
    "showStudyList": True,
    "investigationalUseDialog": {"option": "never"},
    "customizationService": [{"autoCineModalities": {"$set": []}}],
    "defaultDataSourceName": "pacs",
    "dataSources": [
        {
            "namespace": "@ohif/extension-default.dataSourcesModule.dicomweb",
            "sourceName": "pacs",
            "configuration": {
                "name": "pacs",
                "qidoRoot": "/dicom-web",
                "wadoRoot": "/dicom-web",
                "imageRendering": "wadors",
                "thumbnailRendering": "wadors",
                "enableStudyLazyLoad": True,
            },
        }
    ],
}
# The viewer's own service worker loads from a CDN.
SCRIPTS = {"app-config.js": f"window.config = {json.dumps(CONFIG)};", "init-service-worker.js": ""}
GRID_PROTOCOL = "@ohif/mnGrid"  # the hanging protocol that shows the first four series
BROWSER_OPTIONS = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--disable-background-networking"]


@contextmanager
def start_ohif(directory, datasets, width=1500, height=900):
    """Yield a `Viewer` of an Orthanc server that stores `datasets` in `directory`."""
    viewer_directory = Path(os.environ.get("DICOM_AI_OHIF") or skip_missing_dependency("OHIF (see .ci/ohif)"))
    chromium = find_program("chromium")
    with run_orthanc(directory) as pacs, sync_playwright() as playwright:
        for dataset in datasets:
            dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
            pacs.request_json("/instances", file.getvalue())

        def serve_viewer_file(route):
            """Serve the viewer's files under Orthanc's origin, so that no proxy is needed."""
            name = urlsplit(route.request.url).path.lstrip("/")
            if not route.request.url.startswith(pacs.url):
                route.abort()
            elif name in SCRIPTS:
                route.fulfill(body=SCRIPTS[name], content_type="text/javascript")
            else:
                route.fulfill(
                    path=viewer_directory / name
                    if (viewer_directory / name).is_file()
                    else viewer_directory / "index.html"
                )

        browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_OPTIONS)
        context = browser.new_context(viewport={"width": width, "height": height}, base_url=pacs.url)
        context.set_default_timeout(120_000)
        context.route(lambda url: not url.startswith(f"{pacs.url}/dicom-web/"), serve_viewer_file)
        context.add_init_script("""localStorage.setItem('shownTours', '["basicViewerTour"]')""")
        yield Viewer(context.new_page())
        browser.close()


class Viewer:
    def __init__(self, page):
        self.page = page

    def open_study(self, study_instance_uid, protocol):
        self.page.goto(f"/viewer?StudyInstanceUIDs={study_instance_uid}&hangingProtocolId={protocol}")

    def get_pane(self, index):
        return self.page.locator("[data-cy=viewport-pane]").nth(index)

    def wait_for_images(self, count):
        """Wait until `count` viewports show an image, and return the SOP Instance UID in each."""
        script = """count => {
            const ids = [...document.querySelectorAll("[data-viewport-uid]")].map(e => e.dataset.viewportUid);
            const viewports = ids.map(id => window.services.cornerstoneViewportService.getCornerstoneViewport(id));
            const uids = viewports.map(v => v?.csImage?.imageId.match(/instances\\/([\\d.]+)/)[1]).filter(Boolean);
            return uids.length === count && uids;
        }"""
        return self.page.wait_for_function(script, arg=count, polling=250).json_value()

    def split_viewport(self):
        self.page.evaluate("window.commandsManager.runCommand('setViewportGridLayout', {numRows: 1, numCols: 2})")
        self.wait_for_images(2)

    def show_series(self, series_description, index):
        """Display the series with `series_description` in viewport `index` by double-clicking its thumbnail."""
        self.get_pane(index).click()
        self.page.locator("[data-cy^=study-browser-thumbnail]", has_text=series_description).first.dblclick()

    def wait_for_outline(self, index, label):
        """Return the outline with `label` in viewport `index`, as (column, row) points of the displayed image."""
        drawing = self.get_pane(index).locator("svg.svg-layer g", has_text=label)
        # OHIF sometimes draws the image before it has loaded the outlines, and adds them only at the next redraw.
        widths = itertools.cycle([self.page.viewport_size["width"] + change for change in (2, 0)])

        def count_outlines_after_redraw():
            self.page.set_viewport_size(self.page.viewport_size | {"width": next(widths)})
            self.page.wait_for_timeout(1500)
            return drawing.count()

        wait_until(count_outlines_after_redraw)
        return np.array(
            drawing.evaluate("""label => {
                const id = label.closest("[data-viewport-uid]").dataset.viewportUid;
                const viewport = window.services.cornerstoneViewportService.getCornerstoneViewport(id);
                const image = viewport.getImageData().imageData;
                const points = [...label.previousElementSibling.points];
                return points.map(p => [...image.worldToIndex(viewport.canvasToWorld([p.x, p.y]))].slice(0, 2));
            }""")
        )

    def get_labels(self, index):
        """Map the text of each label in viewport `index` to its top left and bottom right screen coordinates."""
        labels = (
            self.get_pane(index)
            .locator("svg.svg-layer g text")
            .evaluate_all("""labels => labels.map(label => {
            const box = label.getBoundingClientRect();
            return [label.textContent, [[box.left, box.top], [box.right, box.bottom]]];
        })""")
        )
        return {text: np.array(corners) for text, corners in labels}

    def take_screenshot(self, index):
        return np.asarray(Image.open(io.BytesIO(self.get_pane(index).screenshot())).convert("RGB"))
