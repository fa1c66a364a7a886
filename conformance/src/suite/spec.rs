//! A row of the table of cases.

use std::fmt;

use serde::Serialize;

use super::{check::Check, role::Role, trial::Trial};

/// How firmly the RFC asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Level {
    /// A requirement.
    Must,
    /// A recommendation.
    Should,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Must => "MUST",
            Self::Should => "SHOULD",
        })
    }
}

/// A row of the table of cases. It stands for both roles unless it names one.
pub(super) struct Spec<Body = Box<dyn Fn(&mut Trial<'_>) -> Check + Send + Sync>> {
    pub(super) name: &'static str,
    pub(super) rfc: u16,
    pub(super) section: &'static str,
    pub(super) level: Level,
    pub(super) rule: &'static str,
    pub(super) only: Option<Role>,
    pub(super) after: Option<&'static str>,
    pub(super) disruptive: bool,
    pub(super) body: Body,
}

pub(super) fn must(rfc: u16, section: &'static str, name: &'static str) -> Spec<()> {
    Spec {
        name,
        rfc,
        section,
        level: Level::Must,
        rule: "",
        only: None,
        after: None,
        disruptive: false,
        body: (),
    }
}

pub(super) fn should(rfc: u16, section: &'static str, name: &'static str) -> Spec<()> {
    Spec { level: Level::Should, ..must(rfc, section, name) }
}

impl Spec<()> {
    pub(super) fn rule(self, rule: &'static str) -> Self {
        Self { rule, ..self }
    }

    pub(super) fn only(self, role: Role) -> Self {
        let only = Some(role);
        Self { only, ..self }
    }

    /// Skips the case unless the one named passes, so that one cause is one failure.
    pub(super) fn after(self, name: &'static str) -> Self {
        let after = Some(name);
        Self { after, ..self }
    }

    pub(super) fn disruptive(self) -> Self {
        let disruptive = true;
        Self { disruptive, ..self }
    }

    pub(super) fn check(
        self,
        body: impl Fn(&mut Trial<'_>) -> Check + Send + Sync + 'static,
    ) -> Spec {
        Spec {
            name: self.name,
            rfc: self.rfc,
            section: self.section,
            level: self.level,
            rule: self.rule,
            only: self.only,
            after: self.after,
            disruptive: self.disruptive,
            body: Box::new(body),
        }
    }
}
