//! The memory that a container or a job scheduler allows this process.

use std::fs::read_to_string;
use std::path::Path;

/// The least limit of its control groups and of their parents, in either version of those.
pub(crate) fn memory_limit() -> Option<u64> {
    limit_in(&read_to_string("/proc/self/cgroup").ok()?, "/sys/fs/cgroup".as_ref())
}

fn limit_in(groups: &str, mount: &Path) -> Option<u64> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => (mount.into(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit = |group| read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(limit).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_of_a_group_and_its_parents_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("job/memory.max", "3000\n"),
            ("job/step/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "5000\n"),
        ] {
            let path = mount.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        assert_eq!(limit_in("0::/job/step\n", mount.path()), Some(3000));
        // A container may see its own group as the root, under the host's name for it.
        assert_eq!(limit_in("5:cpu:/job\n4:memory:/docker/a\n", mount.path()), Some(5000));
        assert_eq!(limit_in("0::/other\n", mount.path()), None);
    }
}
