//! Framing, markers, CRC and placement, with no socket.
#![allow(missing_docs)]

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use iwarp_rdmap::{
    ddp::{Access, Table},
    mpa::{Batch, Deframer, Framer, Framing},
};

const SIZES: [usize; 3] = [64, 1428, 64_000];
const FRAMINGS: [(&str, Framing); 3] = [
    ("plain", Framing { markers: false, crc: false }),
    ("crc", Framing { markers: false, crc: true }),
    ("crc and markers", Framing { markers: true, crc: true }),
];

fn framing(criterion: &mut Criterion) {
    for (name, framing) in FRAMINGS {
        let mut group = criterion.benchmark_group(name);
        for size in SIZES {
            let (payload, mut wire, mut scratch) = (vec![7; size], Vec::new(), Vec::new());
            group.throughput(Throughput::Bytes(size as u64));
            group.bench_function(BenchmarkId::new("frame", size), |bencher| {
                let mut framer = Framer::new(framing);
                bencher.iter(|| {
                    scratch.clear();
                    let mut batch = Batch::new(&mut scratch);
                    framer.frame(&mut batch, &[0; 14], [black_box(&payload[..])]);
                    batch.len()
                });
            });
            Framer::new(framing).frame_copied(&mut Batch::new(&mut wire), &[0; 14], [&payload[..]]);
            group.bench_function(BenchmarkId::new("deframe", size), |bencher| {
                let deframer = Deframer::new(framing);
                bencher.iter(|| {
                    deframer.peek(black_box(&wire), &mut scratch).unwrap().unwrap().ulpdu.len()
                });
            });
        }
    }
}

fn placement(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("place");
    for size in SIZES {
        let (mut table, payload) = (Table::new([1; 16]), vec![7; size]);
        let stag = table.insert(vec![0; size], 0, Access::WRITE).unwrap();
        group.bench_function(BenchmarkId::new("bytes", size), |bencher| {
            bencher.iter(|| table.place(black_box(stag), 0, &payload).unwrap().is_some());
        });
    }
    for count in [10, 1_000_000] {
        let mut table = Table::new([1; 16]);
        let stags: Vec<_> =
            (0..count).map(|_| table.insert(vec![0], 0, Access::WRITE).unwrap()).collect();
        for (name, stags) in
            [("the same STag among", &stags[..1]), ("each STag in turn among", &stags)]
        {
            let mut stags = stags.iter().cycle();
            group.bench_function(BenchmarkId::new(name, count), |bencher| {
                bencher
                    .iter(|| table.resolve(*stags.next().unwrap(), 0, 1, Access::WRITE).unwrap().1);
            });
        }
    }
}

criterion_group!(benches, framing, placement);
criterion_main!(benches);
