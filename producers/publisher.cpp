// Sends 64 frames of uint8[3,256,224] to the stream "cam" of a daemon's --pull endpoint. See docs/protocol.md.
//
//   apt install libzmq3-dev libmsgpack-cxx-dev
//   c++ -std=c++17 -DMSGPACK_NO_BOOST producers/publisher.cpp -lzmq -o publisher && ./publisher tcp://127.0.0.1:5556

#include <zmq.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <msgpack.hpp>
#include <string>
#include <vector>

struct Header {
    std::vector<int> shape;
    std::string dtype, source;
    std::int64_t seq, stamp;
    MSGPACK_DEFINE_MAP(shape, dtype, source, seq, stamp)
};

static void check(int result, const char *what) {
    if (result < 0) {
        std::fprintf(stderr, "%s: %s\n", what, zmq_strerror(zmq_errno()));
        std::exit(1);
    }
}

int main(int count, char **arguments) {
    if (count != 2) {
        std::fprintf(stderr, "usage: %s ENDPOINT\n", arguments[0]);
        return 2;
    }
    void *context = zmq_ctx_new();
    void *push = zmq_socket(context, ZMQ_PUSH);
    const int queued_frames = 8;  // The default would queue 1000.
    check(zmq_setsockopt(push, ZMQ_SNDHWM, &queued_frames, sizeof queued_frames), "queue size");
    check(zmq_connect(push, arguments[1]), arguments[1]);

    const std::string stream = "cam";
    for (int seq = 0; seq < 64; seq++) {
        const std::vector<std::uint8_t> frame(3 * 256 * 224, seq);
        const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
        msgpack::sbuffer header;
        msgpack::pack(header, Header{{3, 256, 224}, "uint8", "cpp", seq, now.count()});
        check(zmq_send(push, stream.data(), stream.size(), ZMQ_SNDMORE), "send");
        check(zmq_send(push, header.data(), header.size(), ZMQ_SNDMORE), "send");
        check(zmq_send(push, frame.data(), frame.size(), 0), "send");
    }
    zmq_close(push);
    return zmq_ctx_term(context);  // Waits until all is sent.
}
