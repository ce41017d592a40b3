//! Drives Chromium through the DevTools protocol, over a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::lab::{Lab, is_there};

/// It panics at any script error, message in the console or request for another file.
pub struct Browser {
    chromium: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
    has_loaded: bool,
}

impl Browser {
    pub fn open(lab: &Lab, page: &str) -> Option<Self> {
        if !is_there("chromium", Command::new("chromium").arg("--version").output().is_ok()) {
            return None;
        }
        let start = "exec chromium --headless --no-sandbox --disable-gpu --disable-quic --no-first-run \
                     --disable-background-networking --disable-component-update --disable-sync --user-data-dir=profile \
                     --window-size=1366,768 --remote-debugging-pipe 3<&0 4>&1 >chromium.log 2>&1";
        let mut shell = Command::new("sh");
        shell.args(["-c", start]).current_dir(lab.path("")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut chromium = shell.spawn().unwrap();
        let replies = BufReader::new(chromium.stdout.take().unwrap());
        let mut browser = Self { chromium, replies, session: None, has_loaded: false };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        let mut attached = browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}));
        browser.session = Some(attached["sessionId"].take());
        for domain in ["Runtime", "Log", "Page", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.has_loaded = false;
        browser.call("Page.navigate", json!({"url": format!("file://{}", lab.path(page).display())}));
        while !browser.has_loaded {
            browser.receive();
        }
        Some(browser)
    }

    fn receive(&mut self) -> Value {
        let mut bytes = Vec::new();
        self.replies.read_until(0, &mut bytes).unwrap();
        assert_eq!(bytes.pop(), Some(0), "Chromium has ended");
        let message: Value = serde_json::from_slice(&bytes).unwrap();
        let (method, details) = (message["method"].as_str().unwrap_or(""), &message["params"]);
        let troubles =
            ["Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded", "Page.javascriptDialogOpening"];
        let is_fetch = method == "Network.requestWillBeSent"
            && details["type"] != "Document"
            && details["request"]["url"] != "data:,";
        assert!(!troubles.contains(&method) && !is_fetch && message["error"].is_null(), "{message:#}");
        self.has_loaded |= method == "Page.loadEventFired";
        message
    }

    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        let mut request = json!({"id": 1, "method": method, "params": parameters});
        self.session.iter().for_each(|session| request["sessionId"] = session.clone());
        self.chromium.stdin.as_mut().unwrap().write_all(format!("{request}\0").as_bytes()).unwrap();
        std::iter::repeat_with(|| self.receive()).find(|message| message["id"] == 1).unwrap()["result"].take()
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        let request = json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        let mut outcome = self.call("Runtime.evaluate", request);
        assert!(outcome["exceptionDetails"].is_null(), "{outcome:#}");
        outcome["result"]["value"].take()
    }

    /// Of each element that the selector finds.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})].map(it => it.textContent)", json!(selector));
        serde_json::from_value(self.evaluate(&all)).unwrap()
    }

    pub fn text(&mut self, selector: &str) -> String {
        self.texts(selector).into_iter().next().unwrap_or_else(|| panic!("there is no {selector}"))
    }

    /// Takes the names of keys, with spaces between them.
    pub fn press(&mut self, keys: &str) {
        for key in keys.split(' ') {
            let (text, code) = match key {
                "Enter" => ("\r", 13),
                "Tab" => ("", 9),
                _ => (if key.len() == 1 { key } else { "" }, 0),
            };
            for kind in ["keyDown", "keyUp"] {
                let event = json!({"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code});
                self.call("Input.dispatchKeyEvent", event);
            }
        }
    }

    /// Between two shares of an element's width.
    pub fn drag(&mut self, selector: &str, from: f64, to: f64) {
        let element = format!("document.querySelector({})", json!(selector));
        let place =
            format!("{element}.scrollIntoView({{block: 'center'}}), {element}.getBoundingClientRect().toJSON()");
        let place = self.evaluate(&place);
        let [x, y, width, height] = ["x", "y", "width", "height"].map(|key| place[key].as_f64().unwrap());
        for (kind, share) in [("mousePressed", from), ("mouseMoved", to), ("mouseReleased", to)] {
            let (x, y) = (x + width * share, y + height / 2.0);
            self.call(
                "Input.dispatchMouseEvent",
                json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1}),
            );
        }
    }

    pub fn click(&mut self, selector: &str) {
        self.drag(selector, 0.5, 0.5);
    }
}

impl Drop for Browser {
    /// Chromium ends when its pipe is closed, which waiting does.
    fn drop(&mut self) {
        self.chromium.wait().ok();
    }
}
