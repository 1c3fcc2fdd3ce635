//! A loopback TCP server on a thread of its own, so it runs whatever the test's runtime and clock do.

use std::net::Ipv4Addr;
use std::thread::JoinHandle;

use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::oneshot;

use crate::eventually;

/// Once this is dropped, the port and every connection are closed.
pub(crate) struct Listener(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Listener {
    pub fn open<F>(port: u16, serve: impl Fn(TcpStream) -> F + Send + 'static) -> Self
    where
        F: Future<Output = std::io::Result<()>> + Send + 'static,
    {
        let socket = TcpSocket::new_v4().expect("open a socket");
        socket.set_reuseaddr(true).expect("set SO_REUSEADDR");
        // A child that is being forked holds a copy of the port's last listener for a moment.
        eventually("the port is free", || socket.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok());
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .expect("build a runtime");
        let listener = {
            let _context = runtime.enter();
            socket.listen(1024).expect("listen")
        };
        runtime.spawn(async move {
            loop {
                let (stream, _) = listener.accept().await.expect("accept a connection");
                tokio::spawn(serve(stream));
            }
        });
        let (stop, stopped) = oneshot::channel();
        Self(Some((stop, std::thread::spawn(move || drop(runtime.block_on(stopped))))))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
