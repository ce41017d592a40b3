//! Writes short text traces with call sites.

use std::fmt::Write;

use crate::lab::Lab;

/// Names that mean something to HTML, to folded stacks, to CSV or to a spreadsheet.
pub const AWKWARD: [&str; 6] = [
    "</script><img src=x onerror=alert(1)>",
    "Vec<[u8; 32]>::push",
    "=cmd|'/C calc'!A0",
    "say \"a,b\"\nnext\u{1b}[2J",
    "# lambda",
    "größe 12",
];

#[derive(Default)]
pub struct Text {
    lines: String,
    frames: u32,
    objects: u32,
}

impl Text {
    /// Defines a stack, given innermost first, and returns its number. No two frames have the same line.
    pub fn site(&mut self, stack: &[&str]) -> u32 {
        for (depth, function) in stack.iter().rev().enumerate() {
            self.frames += 1;
            let (id, name) = (self.frames, function.bytes().map(|byte| format!("%{byte:02X}")).collect::<String>());
            let caller = if depth > 0 { format!(" caller=s{}", id - 1) } else { String::new() };
            writeln!(self.lines, "frame f{id} function={name} file=a.c line={id}\nsite s{id} frame=f{id}{caller}")
                .unwrap();
        }
        self.frames
    }

    /// Allocates a block, and returns its number.
    pub fn alloc(&mut self, thread: u32, size: u64, stack: &[&str]) -> u32 {
        let site = self.site(stack);
        self.objects += 1;
        writeln!(self.lines, "t{thread} alloc o{} size={size} at=s{site}", self.objects).unwrap();
        self.objects
    }

    pub fn line(&mut self, line: &str) {
        writeln!(self.lines, "{line}").unwrap();
    }

    pub fn save(&self, lab: &Lab, name: &str) {
        lab.trace(name, &self.lines);
    }
}

/// A trace that keeps one block at each site.
pub fn keep(lab: &Lab, name: &str, blocks: &[(u64, &[&str])]) {
    let mut text = Text::default();
    for (size, stack) in blocks {
        text.alloc(0, *size, stack);
    }
    text.save(lab, name);
}
