//! What importing and exporting LeRobot's datasets must agree on.

use serde_json::Value as Json;

pub(crate) const INFO: &str = "meta/info.json";
pub(crate) const STATS: &str = "meta/stats.json";
pub(crate) const TASK_TABLE: &str = "meta/tasks.parquet";
/// In a depth camera's `info`.
pub(crate) const DEPTH_PARAMETERS: [&str; 4] =
    ["video.depth_min", "video.depth_max", "video.shift", "video.use_log"];

/// The table's attributes. The last two are JSON, by LeRobot's keys.
pub(crate) const FPS: &str = "fps";
pub(crate) const ROBOT_TYPE: &str = "robot_type";
pub(crate) const FEATURES: &str = "features";
pub(crate) const STATISTICS: &str = "statistics";

const OF_THE_NEXT_STEP: [&str; 3] = ["reward", "done", "success"];

/// The field that a key becomes.
pub(crate) fn name_of(key: &str) -> String {
    match key.split_once('.') {
        Some(("observation" | "action", _)) => key.replace('.', "/"),
        Some(("next", name)) if OF_THE_NEXT_STEP.contains(&name) => name.into(),
        _ => key.into(),
    }
}

/// The key that a field becomes.
pub(crate) fn key_of(name: &str, is_image: bool) -> String {
    match name {
        "observation" if is_image => "observation.image".into(),
        "observation" => "observation.state".into(),
        _ if OF_THE_NEXT_STEP.contains(&name) => format!("next.{name}"),
        _ => name.replace(['/', '\\', '\0'], "."),
    }
}

pub(crate) fn is_depth_map(feature: &Json) -> bool {
    let says_so = |info: &Json| info["is_depth_map"] == true || info["video.is_depth_map"] == true;
    says_so(&feature["info"]) || says_so(&feature["video_info"])
}
