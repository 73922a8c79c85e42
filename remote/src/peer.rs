//! Which user of this machine is at the other end of a connection. `None` if that cannot be told.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use socket2::Socket;

pub(super) type User = u32;

const TCP_TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
const LISTENING: &str = "0A";
/// Established, or about to be. A socket that has been closed is listed as root's.
const CONNECTED: [&str; 2] = ["01", "03"];
/// Linux may skip a row while other sockets come and go.
const READINGS: usize = 3;
/// How Linux shows every user that a user namespace has no number for.
const OVERFLOW_USER: User = 65534;

pub(super) fn own_user() -> User {
    nix::unistd::geteuid().as_raw()
}

pub(super) fn can_tell_tcp_users() -> bool {
    fs::File::open(TCP_TABLES[0]).is_ok()
}

/// It reads files, so it is not for a thread that serves other connections.
pub(super) fn peer_user(socket: &Socket) -> Option<User> {
    let user = match socket.local_addr().ok()?.as_socket() {
        Some(near) => tcp_user(socket, canonical(near)),
        None => unix_user(socket),
    };
    user.filter(is_one_user)
}

#[cfg(target_os = "linux")]
fn unix_user(socket: &Socket) -> Option<User> {
    use nix::sys::socket::{getsockopt, sockopt};
    getsockopt(socket, sockopt::PeerCredentials).ok().map(|peer| peer.uid())
}

#[cfg(not(target_os = "linux"))]
fn unix_user(socket: &Socket) -> Option<User> {
    nix::unistd::getpeereid(socket).ok().map(|(user, _)| user.as_raw())
}

fn tcp_user(socket: &Socket, near: SocketAddr) -> Option<User> {
    let far = canonical(socket.peer_addr().ok()?.as_socket()?);
    let mut tables = TCP_TABLES.iter().cycle().take(READINGS * TCP_TABLES.len());
    let user = tables.find_map(|path| owner(&fs::read_to_string(path).ok()?, far, near))?;
    // After a reset, the row may be that of a later socket with the same port.
    socket.peer_addr().ok().and(Some(user))
}

fn is_one_user(&user: &User) -> bool {
    let has_all_users = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    user != OVERFLOW_USER || fs::read_to_string("/proc/self/uid_map").map_or(true, has_all_users)
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

struct Row<'a> {
    local: SocketAddr,
    remote: SocketAddr,
    state: &'a str,
    user: User,
    has_file: bool,
}

impl<'a> Row<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut cells = line.split_ascii_whitespace();
        let (local, remote) = (parse_address(cells.nth(1)?)?, parse_address(cells.next()?)?);
        let (state, user) = (cells.next()?, cells.nth(3)?.parse().ok()?);
        Some(Self { local, remote, state, user, has_file: cells.nth(1)? != "0" })
    }
}

/// The host is in words of 32 bits, each in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let number = u128::from_str_radix(host, 16).ok()?;
    let word = |from_end: u32| ((number >> (32 * from_end)) as u32).to_ne_bytes();
    let host = match host.len() {
        8 => IpAddr::from(word(0)),
        _ => IpAddr::from(bytemuck::cast::<_, [u8; 16]>([3, 2, 1, 0].map(word))),
    };
    Some(canonical(SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?)))
}

/// Whose the socket at `local` is that is connected to `remote`.
fn owner(table: &str, local: SocketAddr, remote: SocketAddr) -> Option<User> {
    let rows: Vec<Row> = table.lines().filter_map(Row::parse).collect();
    let is_it = |r: &&Row| (r.local, r.remote) == (local, remote) && CONNECTED.contains(&r.state);
    let socket = rows.iter().find(is_it)?;
    if socket.has_file {
        return Some(socket.user);
    }
    // It has not been accepted yet.
    let listens = |row: &&Row| {
        (row.state, row.local.port()) == (LISTENING, local.port())
            && (row.local.ip() == local.ip() || row.local.ip().is_unspecified())
    };
    let mut users = rows.iter().filter(listens).map(|row| row.user);
    users.next().filter(|&first| users.all(|user| user == first))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_socket_has_its_owner_before_it_is_accepted_and_none_once_it_is_closed() {
        let table = || fs::read_to_string(TCP_TABLES[0]).unwrap();
        let find = |local, remote| (0..READINGS).find_map(|_| owner(&table(), local, remote));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let stream = TcpStream::connect(server).unwrap();
        let client = stream.local_addr().unwrap();
        assert_eq!(find(server, client), Some(own_user()));
        let _accepted = listener.accept().unwrap();
        assert_eq!(find(client, server), Some(own_user()));
        stream.shutdown(std::net::Shutdown::Both).unwrap();
        drop(stream);
        assert_eq!(find(client, server), None);
    }
}
