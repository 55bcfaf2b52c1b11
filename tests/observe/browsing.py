"""Headless Chromium that can reach nothing but this machine."""

import os
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from tests.support import require_program

DESKTOP, PHONE = (1400, 1000), (375, 740)
_FLAGS = "headless disable-gpu no-first-run disable-background-networking disable-component-update"


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, address, size=DESKTOP):
        """Returns once the page has drawn all that it shows."""
        screen = {"width": size[0], "height": size[1], "deviceScaleFactor": 1}
        self.driver.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride", screen | {"mobile": size == PHONE}
        )
        self.driver.get(address)
        self.until(lambda: self.count("body.ready"))

    def until(self, holds):
        WebDriverWait(self.driver, 60, 0.02).until(lambda _: holds())

    def until_text(self, selector, wanted):
        self.until(lambda: wanted in self.text(selector))

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def count(self, selector):
        return self.run("return document.querySelectorAll(arguments[0]).length", selector)

    def text(self, selector):
        """What a reader sees of it, without what is hidden or folded away."""
        script = "const e = document.querySelector(arguments[0]); return e?.checkVisibility() "
        return self.run(script + "? e.innerText : ''", selector)

    def click(self, selector):
        self.run("arguments[0].scrollIntoView({block: 'center'})", self.find(selector))
        self.find(selector).click()

    def type(self, selector, text):
        self.find(selector).clear()
        self.find(selector).send_keys(text)

    def complaints(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]


@contextmanager
def chromium(profile):
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium", "chromium")
    for flag in (*_FLAGS.split(), f"user-data-dir={profile}", "hide-scrollbars"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(require_program("chromedriver", "chromium-driver"))
    with webdriver.Chrome(options, service) as driver:
        yield Browser(driver)
