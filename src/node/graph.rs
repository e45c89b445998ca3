//! What the node's pods depend on, directly or through a claim and its volume. Pure.

use std::collections::{HashMap, HashSet};
use std::mem::{replace, take};

use super::{Pod, Reference};

/// What the audit found when it last read an object from flash.
#[derive(Clone, Copy, PartialEq)]
pub struct ReadBack {
    /// Of the stored copy, as the cache gives it.
    pub revision: u64,
    pub exists: bool,
}

#[derive(Default)]
struct Vertex {
    /// How many pods and other vertices refer to it.
    referrers: u32,
    edges: Vec<Reference>,
    /// Why the API server would not give the object.
    refusal: Option<String>,
    read_back: Option<ReadBack>,
}

#[derive(Default)]
pub struct Graph {
    vertices: HashMap<Reference, Vertex>,
    /// The references that came or went, or whose referrer changed.
    dirty: HashSet<Reference>,
}

impl Graph {
    pub(super) fn replace_pod(&mut self, old: Option<&Pod>, new: Option<&Pod>) {
        for (reference, _) in new.iter().flat_map(|pod| &pod.references) {
            self.add(reference);
        }
        for (reference, _) in old.iter().flat_map(|pod| &pod.references) {
            self.remove(reference);
        }
    }

    /// Notes what an object was found to refer to, or why it could not be fetched.
    pub(super) fn link(&mut self, from: &Reference, to: Vec<Reference>, refusal: Option<String>) {
        let Some(vertex) = self.vertices.get_mut(from) else {
            return;
        };
        vertex.refusal = refusal;
        vertex.read_back.take_if(|_| vertex.edges != to);
        let old = replace(&mut vertex.edges, to.clone());
        to.iter().for_each(|reference| self.add(reference));
        old.iter().for_each(|reference| self.remove(reference));
    }

    pub(super) fn take_dirty(&mut self) -> HashSet<Reference> {
        take(&mut self.dirty)
    }

    pub(super) fn contains(&self, reference: &Reference) -> bool {
        self.vertices.contains_key(reference)
    }

    pub(super) fn references(&self) -> impl Iterator<Item = &Reference> {
        self.vertices.keys()
    }

    pub fn refusal(&self, reference: &Reference) -> Option<String> {
        self.vertices.get(reference)?.refusal.clone()
    }

    pub fn edges(&self, of: &Reference) -> Vec<Reference> {
        self.vertices
            .get(of)
            .map(|it| it.edges.clone())
            .unwrap_or_default()
    }

    /// The last reading of an object, and what it refers to.
    pub fn read_back(&self, reference: &Reference) -> Option<(ReadBack, Vec<Reference>)> {
        let vertex = self.vertices.get(reference)?;
        Some((vertex.read_back?, vertex.edges.clone()))
    }

    /// A reading is kept only if the `edges` that it found are the graph's.
    pub fn set_read_back(&mut self, of: &Reference, found: Option<ReadBack>, edges: &[Reference]) {
        if let Some(vertex) = self.vertices.get_mut(of) {
            vertex.read_back = found.filter(|_| vertex.edges == edges);
        }
    }

    fn add(&mut self, reference: &Reference) {
        self.dirty.insert(reference.clone());
        let vertex = self.vertices.entry(reference.clone()).or_default();
        vertex.referrers += 1;
    }

    fn remove(&mut self, reference: &Reference) {
        let Some(vertex) = self.vertices.get_mut(reference) else {
            return;
        };
        vertex.referrers -= 1;
        if vertex.referrers == 0 {
            let edges = take(&mut vertex.edges);
            self.vertices.remove(reference);
            self.dirty.insert(reference.clone());
            edges.iter().for_each(|further| self.remove(further));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Kind;
    use super::*;

    #[test]
    fn a_change_touches_only_its_own_references_and_the_last_referrer_takes_them_along() {
        let claim = |name| Reference::object(Kind::PersistentVolumeClaim, "a", name);
        let volume = Reference::object(Kind::PersistentVolume, "", "v");
        let pod = |name| Pod {
            references: vec![(claim(name), false)],
            ..Pod::default()
        };
        let (mut graph, x, y) = (Graph::default(), pod("x"), pod("y"));
        for pod in [&x, &x, &y] {
            graph.replace_pod(None, Some(pod));
        }
        graph.link(&claim("x"), vec![volume.clone()], None);
        graph.take_dirty();
        for (old, new, dirty, left) in [
            (&y, Some(&y), vec![claim("y")], 3),
            (&x, None, vec![], 3),
            (&x, None, vec![claim("x"), volume], 1),
        ] {
            graph.replace_pod(Some(old), new);
            assert_eq!(graph.take_dirty(), HashSet::from_iter(dirty));
            assert_eq!(graph.references().count(), left);
        }
    }
}
