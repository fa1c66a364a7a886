//! What a case is, and how cases are chosen.

use std::{fmt, sync::LazyLock};

use serde::Serialize;

use super::{cases, check::Check, trial::Trial};

/// One rule, tested with the target in one role.
#[derive(Clone, Copy)]
pub struct Case {
    role: Role,
    pub(super) spec: &'static Spec,
}

/// The MPA role that the target plays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// It takes the Request.
    Responder,
    /// It sends the Request.
    Initiator,
}

/// How firmly the RFC asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Level {
    /// A requirement.
    Must,
    /// A recommendation.
    Should,
}

impl Case {
    /// Every case: first for a responder, then for an initiator.
    pub fn all() -> impl Iterator<Item = Self> {
        static SPECS: LazyLock<Vec<Spec>> = LazyLock::new(cases::all);
        [Role::Responder, Role::Initiator]
            .into_iter()
            .flat_map(|role| SPECS.iter().map(move |spec| Self { role, spec }))
            .filter(|case| case.spec.only.is_none_or(|role| role == case.role))
    }

    /// The stable name, such as `responder/crc/generated`.
    pub fn name(&self) -> String {
        format!("{}/{}", self.role, self.spec.name)
    }

    /// The name without the role, such as `crc/generated`.
    pub fn topic(&self) -> &'static str {
        self.spec.name
    }

    /// The role of the target.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Where the rule stands, such as `RFC 5044 section 4.4`.
    pub fn section(&self) -> String {
        format!("RFC {} section {}", self.spec.rfc, self.spec.section)
    }

    /// How firmly the RFC asks.
    pub fn level(&self) -> Level {
        self.spec.level
    }

    /// The rule, in a sentence.
    pub fn rule(&self) -> &'static str {
        self.spec.rule
    }

    /// Whether it can upset a kernel driver, as malformed lengths do.
    pub fn is_disruptive(&self) -> bool {
        self.spec.disruptive
    }

    /// Whether `pattern` is part of the name, or is the section or one that contains it.
    ///
    /// A section is written `5044`, `5044/7.1` or `RFC 5044 section 7.1`.
    pub fn matches(&self, pattern: &str) -> bool {
        let numbers = |text: &str| -> Option<Vec<u16>> {
            let text = text.to_lowercase().replace("rfc", " ");
            let text = text.replace("section", " ");
            let parts = text.split([' ', '/', ':', '.', '§']);
            let parts = parts.filter(|part| !part.is_empty());
            parts.map(|part| part.parse().ok()).collect()
        };
        match (numbers(pattern), numbers(&self.section())) {
            (Some(wanted), Some(own)) => own.starts_with(&wanted),
            _ => self.name().contains(pattern),
        }
    }

    /// The case that must pass for this one to mean anything.
    pub(super) fn prerequisite(&self) -> Option<Self> {
        Some(Self::named(self.role, self.spec.after?))
    }

    pub(super) fn named(role: Role, topic: &str) -> Self {
        let found = Self::all().find(|case| (case.role, case.topic()) == (role, topic));
        found.expect("a prerequisite is a case of the same role")
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Responder => "responder",
            Self::Initiator => "initiator",
        })
    }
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
    name: &'static str,
    rfc: u16,
    section: &'static str,
    level: Level,
    rule: &'static str,
    only: Option<Role>,
    after: Option<&'static str>,
    disruptive: bool,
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
