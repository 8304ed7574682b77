<?xml version="1.0" encoding="UTF-8"?>
<!-- The Fast DDS settings that the bridge gives itself. dds.py says when, and why. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>ringbatch_udp</transport_id>
      <type>UDPv4</type>
      <!-- Linux lowers this to net.core.rmem_max. -->
      <receiveBufferSize>67108864</receiveBufferSize>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="ringbatch" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>ringbatch_udp</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
      <!-- ROS adds shared memory again when discovery is limited to one host. This keeps publishers from using it. -->
      <defaultUnicastLocatorList>
        <locator><udpv4/></locator>
      </defaultUnicastLocatorList>
    </rtps>
  </participant>
</profiles>
