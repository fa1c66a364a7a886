use iwarp_rdmap::ddp::{Access, Error, Header, Queue, Table, Target};
use iwarp_testkit::{Buffer, Segment, op};

use crate::{
    dice::Dice,
    grants::{Assembly, Grants},
};

/// The STag table and an untagged queue against models, carrying on after each error.
pub fn placement(input: &[u8]) {
    let dice = &mut Dice::new(input);
    let (mut table, mut grants) = (Table::<Vec<u8>>::new([3; 16]), Grants::default());
    let mut untagged = Untagged::new(dice.pick(&[1, u32::MAX]));
    while !dice.is_empty() {
        let right = dice.pick(&[Access::WRITE, Access::READ, Access::ATOMIC]);
        match (dice.upto(9), dice.aim(&grants, right)) {
            (0..=2, _) => untagged.step(dice),
            (3..=5, Some((at, len))) => {
                let payload = dice.buffer(len).bytes;
                let ulpdu = Segment::tagged(op::WRITE, at, &payload).emit();
                let (header, parsed) = Header::parse(&ulpdu).expect("a good header");
                assert!(header.target == at.into() && parsed == payload);
                let model =
                    grants.reach(at, len, Access::WRITE).map(|it| it.copy_from_slice(&payload));
                let expected = if len == 0 { Ok(()) } else { model };
                assert_eq!(table.place(at.stag, at.offset, &payload).map(drop), expected);
            }
            (6, Some((at, len))) => {
                let found = table.resolve(at.stag, at.offset, len, right);
                let found = found.map(|(region, range)| &region[range]);
                assert!(found == grants.reach(at, len, right).map(|it| &*it), "resolved wrongly");
            }
            (7, Some((at, _))) if dice.any() => {
                assert_eq!(table.invalidate(at.stag).is_ok(), grants.invalidate(at.stag))
            }
            (7, Some((at, _))) => {
                assert!(table.remove(at.stag) == grants.revoke(at.stag))
            }
            _ => {
                let len = dice.len();
                let (region, base, access) =
                    (dice.buffer(len).bytes, dice.base(len), dice.access());
                grants.expose(
                    table.insert(region.clone(), base, access).ok(),
                    region,
                    base,
                    access,
                );
            }
        }
    }
    assert_eq!(
        table.regions_mut().count(),
        grants.all.iter().filter(|it| it.bytes.is_some()).count()
    );
    for grant in grants.all {
        assert!(table.remove(grant.stag) == grant.bytes, "the memory of {}", grant.stag);
    }
}

struct Untagged {
    queue: Queue,
    buffer: Option<Buffer>,
    msn: u32,
    model: Vec<u8>,
    message: Assembly,
}

impl Untagged {
    fn new(msn: u32) -> Self {
        Self {
            queue: Queue::new(msn),
            buffer: None,
            msn,
            model: Vec::new(),
            message: Assembly::default(),
        }
    }

    fn step(&mut self, dice: &mut Dice<'_>) {
        if self.buffer.is_none() && !dice.fault() {
            let len = dice.len();
            self.model = self.buffer.insert(dice.buffer(len)).bytes.clone();
        }
        let (room, len, last) = (self.model.len(), dice.len(), dice.any());
        let near = dice.pick(&[
            self.message.0.len(),
            0,
            room.saturating_sub(len),
            room,
            u32::MAX as usize,
        ]);
        let offset = (near as u32).wrapping_add(dice.fault().into());
        let msn = self.msn.wrapping_add(if dice.fault() { dice.any() } else { 0 });
        let segment = Segment {
            last,
            offset: offset.into(),
            ..Segment::untagged(op::SEND, msn, &dice.buffer(len).bytes)
        };
        let ulpdu = segment.emit();
        let (header, payload) = Header::parse(&ulpdu).expect("a good header");
        assert_eq!(
            (header.last, header.target),
            (last, Target::Untagged { ulp_data: 0, queue: 0, msn, offset })
        );

        let end = offset as usize + len;
        let expected = match self.buffer {
            _ if msn != self.msn => Err((2, 3)),
            None => Err((2, 2)),
            _ if offset as usize > room => Err((2, 4)),
            _ if end > room => Err((2, 5)),
            _ => {
                self.message.place(&mut self.model, offset as usize, payload);
                Ok(last.then_some(end as u32))
            }
        };
        let found = self.queue.place(self.buffer.as_mut(), (msn, offset), last, payload);
        assert_eq!(found.map_err(Error::type_and_code), expected);
        assert!(self.buffer.as_ref().is_none_or(|it| it.bytes == self.model), "placed wrongly");
        if let Ok(Some(_)) = found {
            *self = Self { queue: self.queue, ..Self::new(msn.wrapping_add(1)) };
        }
    }
}
