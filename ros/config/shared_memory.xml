<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS settings for a camera's driver and the bridge together, on one host. They need no sysctl.
     A message passes through its publisher's segment, so this takes 64 MiB of /dev/shm in each process. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>ringbatch_shm</transport_id>
      <type>SHM</type>
      <segment_size>67108864</segment_size>
      <!-- Messages travel in pieces of 64 KB. The queue must hold a full segment of those, and small messages too. -->
      <port_queue_capacity>4096</port_queue_capacity>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>ringbatch_udp</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="ringbatch" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>ringbatch_shm</transport_id>
        <transport_id>ringbatch_udp</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
