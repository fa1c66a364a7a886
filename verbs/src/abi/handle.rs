//! Objects as C holds them: the header's structure, with our own state behind it.

use std::{cell::UnsafeCell, marker::PhantomData, mem::ManuallyDrop, ops::Deref, sync::Arc};

use iwarp_engine::Process;
use nix::{Result, errno::Errno};

/// Our state for one kind of object.
pub(super) trait Object: Send + Sync {
    /// The structure that is allocated.
    type Whole;
    /// The part of it that the program points to, and where that lies.
    type C;
    const OFFSET: usize = 0;
    /// Whether a forked child may use it.
    const INHERITABLE: bool = false;
}

/// It lives in an `Arc`, of which the program holds one reference, and each object that uses it another.
#[repr(C)]
pub(super) struct Handle<T: Object> {
    whole: UnsafeCell<T::Whole>,
    process: Process,
    state: T,
}

/// A pointer that the program passes: null, or to a live [`Handle`].
#[repr(transparent)]
pub(super) struct Arg<'a, T: Object>(*mut T::C, PhantomData<&'a Handle<T>>);

// SAFETY: the structure is plain data. The program orders its own accesses with the calls that change it.
unsafe impl<T: Object> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T: Object> Sync for Handle<T> {}

impl<T: Object> Handle<T> {
    pub(super) fn new(whole: T::Whole, state: T) -> Arc<Self> {
        Arc::new(Self { whole: UnsafeCell::new(whole), process: Process::current(), state })
    }

    /// Hands a reference to the program.
    pub(super) fn give(self: Arc<Self>) -> *mut T::C {
        Arc::into_raw(self).cast_mut().wrapping_byte_add(T::OFFSET).cast()
    }

    /// The pointer that the program knows it by.
    pub(super) fn pointer(self: &Arc<Self>) -> *mut T::C {
        Arc::as_ptr(self).cast_mut().wrapping_byte_add(T::OFFSET).cast()
    }

    /// Reads or changes the structure. `f` must not call this again.
    #[inline]
    pub(super) fn with<R>(&self, f: impl FnOnce(&mut T::Whole) -> R) -> R {
        // SAFETY: the program makes no other call that uses the same members meanwhile.
        f(unsafe { &mut *self.whole.get() })
    }
}

impl<T: Object> Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.state
    }
}

impl<'a, T: Object> Arg<'a, T> {
    /// # Safety
    ///
    /// `pointer` must be null, or one that [`Handle::give`] gave and that is not destroyed during `'a`.
    #[inline]
    pub(super) unsafe fn new(pointer: *mut T::C) -> Self {
        Self(pointer, PhantomData)
    }

    pub(super) fn pointer(self) -> *mut T::C {
        self.0
    }

    /// Fails with `EBADF` in a forked child, where the threads behind the object are gone.
    #[inline]
    pub(super) fn get(self) -> Result<&'a Handle<T>> {
        if self.0.is_null() {
            return Err(Errno::EINVAL);
        }
        // SAFETY: it points into a live handle.
        let handle = unsafe { &*self.handle() };
        if !T::INHERITABLE && handle.process.is_ancestor() { Err(Errno::EBADF) } else { Ok(handle) }
    }

    /// A reference for an object that uses this one.
    pub(super) fn share(self) -> Result<Arc<Handle<T>>> {
        self.get()?;
        // SAFETY: the program's reference is only borrowed.
        Ok(Arc::clone(&*ManuallyDrop::new(unsafe { Arc::from_raw(self.handle()) })))
    }

    /// Like [`share`](Self::share), where null is allowed.
    pub(super) fn share_if_any(self) -> Result<Option<Arc<Handle<T>>>> {
        (!self.0.is_null()).then(|| self.share()).transpose()
    }

    /// Fails with `EBUSY` if another object uses this one, and otherwise [releases](Self::release) it.
    pub(super) fn destroy(self, finish: impl FnOnce(&Handle<T>) -> Result<()>) -> Result<()> {
        if self.users() > 0 { Err(Errno::EBUSY) } else { self.release(finish) }
    }

    /// How many other objects use this one.
    pub(super) fn users(self) -> usize {
        self.share().map_or(0, |ours| Arc::strong_count(&ours).saturating_sub(2))
    }

    /// Takes the program's reference back, if `finish` succeeds. A forked child that tidies up what it
    /// inherited leaves it alone.
    pub(super) fn release(self, finish: impl FnOnce(&Handle<T>) -> Result<()>) -> Result<()> {
        match self.get() {
            Ok(handle) if !handle.process.is_ancestor() => finish(handle)?,
            Ok(_) | Err(Errno::EBADF) => return Ok(()),
            Err(errno) => return Err(errno),
        }
        // SAFETY: the program has given its reference up.
        drop(unsafe { Arc::from_raw(self.handle()) });
        Ok(())
    }

    #[inline]
    fn handle(self) -> *const Handle<T> {
        self.0.wrapping_byte_sub(T::OFFSET).cast()
    }
}

impl<T: Object> Clone for Arg<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Object> Copy for Arg<'_, T> {}

pub(super) fn pointer_or_null<T: Object>(handle: &Option<Arc<Handle<T>>>) -> *mut T::C {
    handle.as_ref().map_or(std::ptr::null_mut(), Handle::pointer)
}
